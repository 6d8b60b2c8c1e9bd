package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/internal/start/launch"
)

// An exitStatus is that of a command which was run. It needs no message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

func runCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run MODEL -- COMMAND...",
		Short: "Start an engine with its weights on their way, and its compiled kernels restored",
		Long: `Start to fetch a model, restore what the same command compiled at an earlier start, and run it.
{} in the command is the model's path. Signals and the exit status pass through.

What the engine compiles is saved when --ready answers, or when the command exits with 0.
If the daemon cannot give a start cache, the command runs all the same.`,
		Example: `  stoke run llama/3.1-8b --ready http://127.0.0.1:8000/health -- vllm serve {}
  stoke run whisper/large -- python transcribe.py --model {}`,
	}
	opts := launch.Flags(cmd.Flags(), findSocket())
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := opts.Complete(cmd.Flags()); err != nil {
			return usageError{err}
		}
		return exitStatus(launch.Run(opts))
	}
	return cmd
}
