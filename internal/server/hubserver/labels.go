package hubserver

import (
	"bytes"
	"cmp"
	"encoding/json"
	"regexp"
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
	Task       string    `yaml:"pipeline_tag"`
	Library    string    `yaml:"library_name"`
	Tags       oneOrMore `yaml:"tags"`
	BaseModels oneOrMore `yaml:"base_model"`
}

type oneOrMore []string

// UnmarshalYAML takes a word for a list of that word.
func (list *oneOrMore) UnmarshalYAML(node *yaml.Node) error {
	for _, item := range append([]*yaml.Node{node}, node.Content...) {
		if item.ShortTag() == "!!str" && item.Kind == yaml.ScalarNode && node.Kind != yaml.MappingNode {
			*list = append(*list, item.Value)
		}
	}
	return nil
}

var frontMatter = regexp.MustCompile(`(?ms)\A\s*---[ \t\r]*\n(.*?)^---[ \t\r]*$`)

func parseCard(readme []byte) (card modelCard) {
	readme = bytes.TrimPrefix(readme, []byte("\uFEFF"))
	match := frontMatter.FindSubmatch(readme[:min(len(readme), maxFrontMatter)])
	if match != nil {
		_ = yaml.Unmarshal(match[1], &card) // The fields that are sound are still set.
	}
	return card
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
