package hubserver

import (
	"bytes"
	"cmp"
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"stoke.dev/stoke/internal/engine/model"
)

const (
	maxFrontMatter = 256 << 10
	maxTags        = 1000
	maxTagBytes    = 256
)

// labels say what a model is for. transformers picks a pipeline by them.
type labels struct {
	Task    string   `json:"pipeline_tag,omitempty"`
	Library string   `json:"library_name,omitempty"`
	Tags    []string `json:"tags"`
}

// label prefers what a model's card says to what its files suggest. The card and the config
// are the user's text: either may be empty, and what cannot be understood is passed over.
func label(files []model.File, cardText, configText []byte) labels {
	card := parseCard(cardText)
	var config modelConfig
	_ = json.Unmarshal(configText, &config)

	l := labels{Library: cmp.Or(card.Library, guessLibrary(files, config)), Tags: []string{}}
	l.Task = cmp.Or(card.Task, guessTask(l.Library, config))
	tags := append([]string{l.Library, config.ModelType, l.Task}, card.Tags...)
	for _, base := range card.BaseModels {
		tags = append(tags, "base_model:"+base) // transformers picks a tokenizer's fixes by these.
	}
	seen := map[string]bool{"": true}
	for _, tag := range tags {
		if !seen[tag] && len(tag) <= maxTagBytes && len(l.Tags) < maxTags {
			seen[tag] = true
			l.Tags = append(l.Tags, tag)
		}
	}
	return l
}

// A modelCard is the YAML at the top of a README.
type modelCard struct {
	Task, Library    string
	Tags, BaseModels []string
}

// word gives the text of a single value, and "" for anything else.
func word(node *yaml.Node) string {
	if node.Kind != yaml.ScalarNode || node.ShortTag() == "!!null" {
		return ""
	}
	return node.Value
}

// words gives the strings of a list. It takes one string for a list of that string.
func words(node *yaml.Node) (list []string) {
	items := []*yaml.Node{node}
	if node.Kind == yaml.SequenceNode {
		items = node.Content
	}
	for _, item := range items {
		if item.Kind == yaml.ScalarNode && item.ShortTag() == "!!str" {
			list = append(list, item.Value)
		}
	}
	return list
}

var frontMatter = regexp.MustCompile(`(?ms)\A\s*---[ \t\r]*\n(.*?)^---[ \t\r]*$`)

// parseCard walks the YAML itself. To decode it into a struct would compare each key with
// each other, and make an error for each pair that is the same.
func parseCard(readme []byte) (card modelCard) {
	readme = bytes.TrimPrefix(readme, []byte("\uFEFF"))
	match := frontMatter.FindSubmatch(readme[:min(len(readme), maxFrontMatter)])
	var document yaml.Node
	if match == nil || yaml.Unmarshal(match[1], &document) != nil {
		return card
	}
	if len(document.Content) == 0 || document.Content[0].Kind != yaml.MappingNode {
		return card
	}
	fields := map[string]*yaml.Node{"pipeline_tag": {}, "library_name": {}, "tags": {}, "base_model": {}}
	for pair := range slices.Chunk(document.Content[0].Content, 2) {
		if key := pair[0].Value; fields[key] != nil {
			fields[key] = cmp.Or(pair[1].Alias, pair[1])
		}
	}
	return modelCard{word(fields["pipeline_tag"]), word(fields["library_name"]), words(fields["tags"]), words(fields["base_model"])}
}

type modelConfig struct {
	ModelType     string    `json:"model_type"`
	Architectures []string  `json:"architectures"`
	Vision        *struct{} `json:"vision_config"`
}

func guessLibrary(files []model.File, config modelConfig) string {
	has := func(name string) bool {
		_, ok := model.Find(files, name)
		return ok
	}
	switch {
	case has("model_index.json"):
		return "diffusers"
	case has("modules.json"):
		return "sentence-transformers"
	case config.ModelType != "" || len(config.Architectures) > 0:
		return "transformers"
	case has("adapter_config.json"):
		return "peft"
	}
	return ""
}

// tasks go by the end of a class's name in transformers. The first that matches counts.
var tasks = []struct{ suffix, task string }{
	{"ForCausalLM", "text-generation"},
	{"XLMWithLMHeadModel", "fill-mask"},
	{"FlaubertWithLMHeadModel", "fill-mask"},
	{"LMHeadModel", "text-generation"},
	{"ForMaskedLM", "fill-mask"},
	{"ForSequenceClassification", "text-classification"},
	{"ForTokenClassification", "token-classification"},
	{"TapasForQuestionAnswering", "table-question-answering"},
	{"ForQuestionAnswering", "question-answering"},
	{"ForImageClassification", "image-classification"},
	{"ForVideoClassification", "video-classification"},
	{"ForAudioClassification", "audio-classification"},
	{"ForObjectDetection", "object-detection"},
	{"ForSemanticSegmentation", "image-segmentation"},
	{"ForDepthEstimation", "depth-estimation"},
	{"ForCTC", "automatic-speech-recognition"},
	{"WhisperForConditionalGeneration", "automatic-speech-recognition"},
	{"CLIPModel", "zero-shot-image-classification"},
	{"SiglipModel", "zero-shot-image-classification"},
	{"Model", "feature-extraction"},
}

func guessTask(library string, config modelConfig) string {
	if library == "sentence-transformers" {
		return "sentence-similarity"
	}
	for _, class := range config.Architectures {
		if config.Vision != nil && strings.HasSuffix(class, "ForConditionalGeneration") {
			return "image-text-to-text"
		}
		for _, t := range tasks {
			if strings.HasSuffix(class, t.suffix) {
				return t.task
			}
		}
	}
	return ""
}
