package launch

// The Python that a command would use, and its packages.

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// A python is an interpreter, and the folders that its packages are installed in. The zero value is none.
type python struct {
	path    string
	folders []string
}

// findPython takes the program itself, or the one on its first line, or else the one on PATH.
func findPython(program string) python {
	path := interpreterOf(program)
	if path == "" {
		return python{}
	}
	prefix := filepath.Dir(filepath.Dir(path)) // Not where its link leads, which is outside a virtual environment.
	home, _ := os.UserHomeDir()
	candidates := slices.Concat(
		glob(prefix, "lib*/python3*/*-packages"),
		glob(prefix, "local/lib*/python3*/*-packages"),
		glob(home, ".local/lib/python3*/site-packages"),
		filepath.SplitList(os.Getenv("PYTHONPATH")),
	)
	found := python{path: path}
	for _, folder := range candidates {
		resolved, err := filepath.EvalSymlinks(folder)
		if err == nil && !slices.Contains(found.folders, resolved) {
			found.folders = append(found.folders, resolved)
		}
	}
	return found
}

func interpreterOf(program string) string {
	for _, word := range slices.Concat([]string{program}, shebangOf(program), []string{"python3", "python"}) {
		if !strings.HasPrefix(filepath.Base(word), "python") {
			continue
		}
		if path, err := exec.LookPath(word); err == nil {
			return path
		}
	}
	return ""
}

func shebangOf(program string) []string {
	file, err := os.Open(program)
	if err != nil {
		return nil
	}
	defer file.Close()
	head := make([]byte, 256) // The kernel reads no more of it.
	n, _ := file.Read(head)
	line, _, _ := bytes.Cut(head[:n], []byte("\n"))
	if words, isScript := bytes.CutPrefix(line, []byte("#!")); isScript {
		return strings.Fields(string(words))
	}
	return nil
}

// facts names each installed package. Its RECORD has a hash of each of its files.
func (p python) facts() []string {
	if p.path == "" {
		return nil
	}
	facts := []string{p.path, digestOf(p.path)}
	for _, folder := range p.folders {
		for _, info := range glob(folder, "*.*-info") {
			facts = append(facts, info, digestOf(filepath.Join(info, "RECORD")))
		}
	}
	for _, record := range glob(filepath.Dir(filepath.Dir(p.path)), "conda-meta/*.json") {
		facts = append(facts, filepath.Base(record))
	}
	return facts
}

// hasBytecode reports whether nine in ten of the packages come with it.
func (p python) hasBytecode() bool {
	var packages, compiled int
	for _, folder := range p.folders {
		entries, _ := os.ReadDir(folder)
		for _, entry := range entries {
			dir := filepath.Join(folder, entry.Name())
			if strings.Contains(entry.Name(), ".") || !exists(filepath.Join(dir, "__init__.py")) {
				continue
			}
			packages++
			if exists(filepath.Join(dir, "__pycache__")) {
				compiled++
			}
		}
	}
	return packages > 0 && 10*compiled >= 9*packages
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
