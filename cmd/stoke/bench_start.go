package main

import (
	"os"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/start/launch"
	"stoke.dev/stoke/internal/start/startbench"
	"stoke.dev/stoke/internal/util/config"
)

func benchStartCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "start MODEL -- COMMAND...",
		Short: "Time a real server to its first token, from each state",
		Long: `Start a server again and again through the running daemon, and time it to its first token.
{} in the command is the model's path. It evicts the model and its start caches to make the states:

  plain        no "stoke run": empty caches as in a new container, and the weights in memory
  cold         the node has nothing
  weights      it has the weights, and no start cache
  warm         it has both
  start-cache  it has the start cache, and no weights
  peer         it has nothing, and another node has both`,
		Example: "  stoke bench start llama/3.1-8b -- vllm serve {}",
	}
	r := newRemote(cmd)
	var opts startbench.Options
	flags := cmd.Flags()
	flags.SortFlags = false
	config.Var(flags, &opts.States, "state", "names", "plain,cold,weights,warm", someOf(startbench.States()), "separated by commas, or all")
	config.Var(flags, &opts.Runs, "runs", "count", "3", config.Count(1, 1000), "how often to run each")
	config.Var(flags, &opts.Ready, "ready", "url", "http://127.0.0.1:8000/health", launch.ParseReady, "answers 200 when the server is ready")
	flags.StringVar(&opts.Request, "request", "", "the URL to post to for a token (default /v1/completions at the same server)")
	flags.StringVar(&opts.Body, "body", "", "the JSON to post (default a completion of one token)")
	config.Var(flags, &opts.Timeout, "start-timeout", "duration", "30m", parseTimeout, "the limit on each start")
	flags.StringVar(&opts.TempDir, "temp-dir", launch.DefaultTempDir, "where caches are kept during a start")
	flags.StringVar(&opts.PeerSocket, "peer-socket", "", "the socket of a second daemon on this machine, to be the peer")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		opts.Model, opts.Command, err = launch.SplitArguments(flags)
		if err != nil {
			return usageError{err}
		}
		if opts.Ready == nil {
			return usagef("--ready is empty; give the server's health URL")
		}
		opts.Stoke, err = os.Executable()
		if err != nil {
			return err
		}
		opts.Node = r.node()
		opts.RunFlags = []string{"--socket", r.socket, "--token-file", flags.Lookup("token-file").Value.String()}
		if opts.PeerSocket != "" {
			opts.PeerNode = client.NewNode(opts.PeerSocket).WithToken(r.token)
		}
		opts.Progress = os.Stderr
		report, err := startbench.Measure(cmd.Context(), opts)
		if err != nil {
			return err
		}
		return r.print(report, report.Write)
	}
	return cmd
}
