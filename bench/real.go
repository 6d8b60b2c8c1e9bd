package bench

// The real loader: transformers, in a process of its own, timed from that process's start.

import (
	"cmp"
	"context"
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"time"

	"stoke.dev/stoke/internal/util/child"
)

// realPattern stands for the real loader.
const realPattern = "from_pretrained"

//go:embed from_pretrained.py
var realLoader string

var realLoaderEnv = []string{"HF_HUB_OFFLINE=1", "HF_HUB_DISABLE_TELEMETRY=1", "HF_HUB_DISABLE_PROGRESS_BARS=1"}

// checkRealLoader refuses a Python that cannot run it, before any long measurement. It also
// brings the libraries into the page cache, so that the first tool does not pay for that.
func (o Options) checkRealLoader(ctx context.Context) error {
	if o.RealLoader == "" {
		return nil
	}
	if o.Exec != "" {
		return errors.New("--real-loader and --exec each replace the patterns; give only one")
	}
	cmd := exec.Command(o.RealLoader, "-c", "import safetensors, torch; from transformers import AutoModelForCausalLM, LlamaForCausalLM")
	cmd.Env = append(os.Environ(), realLoaderEnv...)
	process, err := child.Start(cmd)
	if err == nil {
		err = process.Wait(ctx)
	}
	if err != nil {
		return fmt.Errorf("--real-loader needs a Python with torch and transformers, and %s gave: %w", o.RealLoader, err)
	}
	return nil
}

// loadWithTransformers stops the clock once the model is built, before its bytes are compared.
func (o Options) loadWithTransformers(ctx context.Context, w workload, dir string, clock stopwatch) (*sample, error) {
	out, childOut, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer out.Close()
	defer context.AfterFunc(ctx, func() { out.Close() })()
	cmd := exec.Command(o.RealLoader, "-c", realLoader, dir)
	cmd.Env = append(os.Environ(), realLoaderEnv...)
	cmd.Stdout = childOut

	s := &sample{began: time.Now(), passes: 1}
	var process *child.Process
	err = clock.start(ctx)
	if err == nil {
		process, err = child.Start(cmd)
	}
	childOut.Close()
	if err != nil {
		return nil, err
	}
	defer process.Kill()

	var said struct {
		ImportSeconds float64  `json:"import_seconds"`
		CPUSeconds    float64  `json:"cpu_seconds"`
		Compared      int      `json:"compared"`
		Wrong         []string `json:"wrong"`
	}
	lines := json.NewDecoder(out)
	err = lines.Decode(&said)
	s.Seconds = s.since(time.Now())
	clock.stop()
	if err == nil {
		err = lines.Decode(&said)
	}
	if err != nil {
		return nil, fmt.Errorf("the real loader failed: %w", cmp.Or(process.Wait(ctx), err))
	}
	if said.Compared == 0 {
		return nil, errors.New("the real loader's model has none of the tensors in its safetensors files, so it cannot be checked")
	}
	if len(said.Wrong) > 0 {
		return nil, errWrongBytes
	}
	s.ImportSeconds = said.ImportSeconds
	s.LoaderCPUSeconds = said.CPUSeconds
	s.sum, err = w.sum(ctx, dir) // The model is what the files hold, and the report checks those.
	return s, err
}
