package model

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
)

// A Choice says which of a model's files are wanted. The zero Choice is a plain pull of
// its bare name. Pins store it.
type Choice struct {
	File    string `json:"file,omitempty"`    // A file or folder in the model, which picks a checkpoint.
	All     bool   `json:"all,omitempty"`     // Every file, or every one under the folder that File names.
	Include Globs  `json:"include,omitempty"` // Instead, every file that matches.
	Exclude Globs  `json:"exclude,omitempty"` // Never these.
	Load    bool   `json:"load,omitempty"`    // Only what a loader of the checkpoint is expected to read.
}

// IsFiltered reports whether patterns have a say.
func (c Choice) IsFiltered() bool { return c.Include != "" || c.Exclude != "" }

// A Reason says why a file is left out.
type Reason string

// The reasons. They are part of the API.
const (
	OtherFormat    Reason = "format"    // The same weights in another format.
	OtherPrecision Reason = "precision" // The same weights in another precision or quantisation.
	OtherVersion   Reason = "version"   // Another version, or shards left from an earlier save.
	Duplicate      Reason = "duplicate" // A blob of a Hugging Face cache that a snapshot has too.
	Training       Reason = "training"  // Training state, and checkpoint-N.
	Adapter        Reason = "adapter"
	Sidecar        Reason = "sidecar"  // Written by an operating system or a tool.
	Unnamed        Reason = "unnamed"  // No part of the checkpoint or folder that was named.
	Filtered       Reason = "filtered" // By a pattern.
)

// An Omission is a file that is left out.
type Omission struct {
	File
	Reason Reason
}

// A Selection is the answer to a Choice. Each file of the tree is in Files or in Omitted.
type Selection struct {
	Checkpoint Checkpoint // Zero unless the files hold one checkpoint that is meant.
	Files      []File     // The checkpoint's weights first, in load order.
	Omitted    []Omission
	Missing    []string // Files that it needs, and the tree lacks.
	Needed     []File   // With patterns: the weights that make it a model, taken or not.
	// Ambiguous is set where several checkpoints could be meant. Files then has them all.
	Ambiguous *AmbiguousError
}

// Err says why the selection cannot be pulled, or is nil.
func (s Selection) Err() error {
	if s.Ambiguous != nil && !s.Ambiguous.parts {
		return s.Ambiguous
	}
	if len(s.Missing) > 0 {
		return &IncompleteError{s.Missing}
	}
	return nil
}

// Digest names the weights of a selection by their place and content. It is the same
// in each revision that has them, and under the name of any folder above them. id gives
// a file's identity. It is "" where there are no weights.
func (s Selection) Digest(id func(File) string) string {
	weights := s.Checkpoint.Weights
	if s.Checkpoint.IsZero() || s.Checkpoint.Format == onnx || s.Checkpoint.sets[0].folder.opaque {
		weights = slices.DeleteFunc(slices.Clone(s.Files), func(f File) bool { return !isBulk(f) })
	}
	if len(weights) == 0 {
		return ""
	}
	h := sha256.New()
	for _, f := range weights {
		fmt.Fprintln(h, id(f))
	}
	return hex.EncodeToString(h.Sum(nil)[:8])
}
