package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/weights"
	"stoke.dev/stoke/internal/util/units"
)

type inspection struct {
	Path        string          `json:"path"`
	TensorCount int             `json:"tensor_count"`
	TotalBytes  int64           `json:"total_bytes"`
	Files       []inspectedFile `json:"files"`
}

type inspectedFile struct {
	File        string            `json:"file"`
	Format      weights.Format    `json:"format"`
	Bytes       int64             `json:"bytes"`
	HeaderBytes int64             `json:"header_bytes"`
	Tensors     []inspectedTensor `json:"tensors"`
	Error       string            `json:"error,omitempty"`
}

type inspectedTensor struct {
	Name   string  `json:"name"`
	DType  string  `json:"dtype"`
	Shape  []int64 `json:"shape"`
	Offset int64   `json:"offset"`
	Size   int64   `json:"bytes"`
}

func inspectCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "inspect PATH",
		Short: "Show the tensors of a safetensors or GGUF file or model folder",
		Long:  "Show tensors, types and sizes from headers alone. It needs no daemon, and under the\nmount it fetches no weights.",
		Args:  takes("PATH"),
	}
	r := newReporter(cmd)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		paths, err := weightsUnder(args[0])
		if err != nil {
			return err
		}
		result := inspection{Path: args[0], Files: make([]inspectedFile, len(paths))}
		var group errgroup.Group
		group.SetLimit(8)
		for i, path := range paths {
			group.Go(func() (err error) { result.Files[i], err = inspectFile(path); return err })
		}
		bad := group.Wait()
		if bad != nil && len(paths) == 1 {
			return bad
		}
		for _, f := range result.Files {
			result.TensorCount, result.TotalBytes = result.TensorCount+len(f.Tensors), result.TotalBytes+f.Bytes
		}
		return errors.Join(r.print(result, result.print), bad)
	}
	return cmd
}

func weightsUnder(root string) (paths []string, err error) {
	if info, err := os.Stat(root); err != nil {
		return nil, fmt.Errorf("%w; give the path of a weights file or a model's folder", err)
	} else if !info.IsDir() {
		return []string{root}, nil
	}
	err = fs.WalkDir(os.DirFS(root), ".", func(path string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() && weights.FormatOf(path) != "" {
			paths = append(paths, filepath.Join(root, path))
		}
		return err
	})
	if err == nil && len(paths) == 0 {
		err = fmt.Errorf("%s holds no .safetensors or .gguf file; give a model's folder", root)
	}
	slices.SortFunc(paths, model.CompareNatural)
	return paths, err
}

func inspectFile(path string) (inspectedFile, error) {
	out := inspectedFile{File: path, Tensors: []inspectedTensor{}}
	h, size, err := weights.ParseFile(path)
	out.Bytes = size
	if err != nil {
		out.Error = err.Error()
		return out, err
	}
	out.Format, out.HeaderBytes = h.Format, h.DataStart
	for _, t := range h.Tensors {
		out.Tensors = append(out.Tensors, inspectedTensor(t))
	}
	return out, nil
}

func (in inspection) print(w io.Writer) {
	byType := map[string]int64{}
	for _, f := range in.Files {
		if f.Error != "" {
			fmt.Fprintf(w, "%s\n\n", plain(f.Error))
			continue
		}
		fmt.Fprintf(w, "%s: %s, %s, %s\n", plain(f.File), f.Format, count(len(f.Tensors), "tensor"), units.Size(f.Bytes))
		for _, t := range f.Tensors {
			fmt.Fprintf(w, "  %s\t%s\t%s\t%s\n", plain(t.Name), plain(t.DType), strings.ReplaceAll(fmt.Sprint(t.Shape), " ", ", "),
				units.Size(t.Size))
			byType[t.DType] += t.Size
		}
		fmt.Fprintln(w)
	}
	fmt.Fprintf(w, "%s in %s, %s", count(in.TensorCount, "tensor"), count(len(in.Files), "file"), units.Size(in.TotalBytes))
	for _, dtype := range slices.Sorted(maps.Keys(byType)) {
		fmt.Fprintf(w, "; %s %s", plain(dtype), units.Size(byType[dtype]))
	}
	fmt.Fprintln(w)
}
