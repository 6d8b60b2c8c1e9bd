package gpuload

// A checkpoint can span folders, such as a pipeline's text_encoder and text_encoder_2.
// Each is a component: a model of its own, whose tensor names another may use too.

import (
	"path"
	"strings"

	"stoke.dev/stoke/internal/engine/weights"
)

// A header lists the tensors of one file.
type header struct {
	file      string
	component string
	tensors   []weights.Tensor
}

func componentOf(file string) string {
	folder, _ := path.Split(file)
	return strings.TrimSuffix(folder, "/")
}

// componentsShareAName decides whether names get a prefix. Where they do not need one
// they must not get one: released clients read such checkpoints by their files' names.
func componentsShareAName(headers []header) bool {
	owners := map[string]string{}
	for _, h := range headers {
		for _, tensor := range h.tensors {
			owner, taken := owners[tensor.Name]
			if taken && owner != h.component {
				return true
			}
			owners[tensor.Name] = h.component
		}
	}
	return false
}

func prefixComponents(headers []header) {
	for _, h := range headers {
		if h.component == "" {
			continue
		}
		for i := range h.tensors {
			h.tensors[i].Name = h.component + "/" + h.tensors[i].Name
		}
	}
}
