// Command stoke is a model weight cache and cold-start accelerator.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"regexp"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/internal/util/config"
)

// A usageError is a mistake in how a command was called. It exits with 2.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// noEnvironment marks a command whose flags only share their names with the
// daemon's, so that STOKE_ settings meant for that must not reach it.
const noEnvironment = "no-environment"

// userInfo matches the credentials in a URL. The flag parser quotes what it refuses.
var userInfo = regexp.MustCompile(`://[^\s"/@]*(:[^\s"]*)?@`)

func main() { os.Exit(run()) }

func run() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.

	root := newRoot()
	accepted := false // Until then, any error is about the arguments.
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := applySettings(cmd)
		accepted = err == nil
		return err
	}
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		err = errors.New("interrupted")
	}
	line := userInfo.ReplaceAllString(strings.Join(strings.Fields(err.Error()), " "), "://…@")
	if _, misused := errors.AsType[usageError](err); misused || !accepted {
		fmt.Fprintf(os.Stderr, "stoke: %s (see `%s --help`)\n", line, cmd.CommandPath())
		return 2
	}
	fmt.Fprintln(os.Stderr, "stoke:", line)
	return 1
}

// applySettings fills the flags that the command line left alone, from the environment and the config file.
func applySettings(cmd *cobra.Command) error {
	if cmd.Annotations[noEnvironment] != "" {
		return nil
	}
	return config.Apply(cmd.Flags())
}

func newRoot() *cobra.Command {
	root := &cobra.Command{
		Use:   "stoke",
		Short: "A model weight cache and cold-start accelerator",
		Long: `Stoke mirrors model weights from object storage onto local disk, and shows them
through a lazy read-only mount. To see it work, run "stoke demo".`,
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.CompletionOptions.DisableDefaultCmd = true
	cobra.EnableCommandSorting = false
	root.AddCommand(
		demoCommand(), serveCommand(), keepCommand(), runCommand(), lsCommand(), statusCommand(), startsCommand(),
		pullCommand(), pinCommand(), unpinCommand(), useCommand(), evictCommand(), pruneCommand(), verifyCommand(), inspectCommand(),
		gpuCommand(), hintsCommand(), whereCommand(), prewarmCommand(), drainCommand(),
		usageCommand(), benchCommand(), doctorCommand(), versionCommand(), completionCommand(), fillSecretsCommand(),
	)
	return root
}

// takes checks a command's arguments. A name in brackets is optional.
func takes(names ...string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) > len(names) {
			return fmt.Errorf("unexpected argument %q", args[len(names)])
		} else if len(args) < len(names) && !strings.HasPrefix(names[len(args)], "[") {
			return fmt.Errorf("%s is missing", names[len(args)])
		}
		return nil
	}
}

func optional(args []string) string {
	if len(args) == 0 {
		return ""
	}
	return args[0]
}
