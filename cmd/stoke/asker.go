package main

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/cluster/errand"
	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/secure"
)

// An asker is a command that talks to the hint service.
type asker struct {
	*reporter
	urls    []string
	secrets secure.Files
}

func newAsker(cmd *cobra.Command) *asker {
	a := &asker{reporter: newReporter(cmd)}
	config.ListVar(cmd.Flags(), &a.urls, "hints", "URL", parseURL, "the hint service; if it repeats, the first that answers")
	clientSecretFlags(cmd.Flags(), &a.secrets)
	return a
}

// alsoAsker gives a command of one node a --hints, for the whole fleet. That counts only on the command
// line, since a node's environment often has STOKE_HINTS for its daemon.
func (r *remote) alsoAsker(cmd *cobra.Command, usage string) (a *asker, isForFleet func() bool) {
	a = &asker{reporter: r.reporter}
	flags := cmd.Flags()
	config.ListVar(flags, &a.urls, "hints", "URL", parseURL, usage)
	flags.StringVar(&a.secrets.CA, "tls-ca", "", "with --hints, the authority of the service's certificate")
	var isGiven bool
	checkArgs := cmd.Args
	cmd.Args = func(cmd *cobra.Command, args []string) error { // It runs before the environment is applied.
		isGiven = flags.Changed("hints")
		return checkArgs(cmd, args)
	}
	return a, func() bool {
		a.secrets.Token = flags.Lookup("token-file").Value.String()
		return isGiven
	}
}

// service gives the way to call the first copy that answers.
func (a *asker) service(ctx context.Context) (errand.Service, error) {
	if len(a.urls) == 0 {
		return nil, usagef("no hint service is given; pass --hints URL, or set STOKE_HINTS")
	}
	creds, err := secure.Load(a.secrets)
	if err != nil {
		return nil, err
	}
	opts := client.HintsOptions{Token: creds.Token, HTTPClient: &http.Client{Transport: creds.Transport(), Timeout: 5 * time.Second}}
	return func(call func(*client.Hints) error) (err error) {
		for _, url := range a.urls {
			err = call(client.NewHints(url, opts))
			if _, refused := errors.AsType[*api.Error](err); err == nil || refused || ctx.Err() != nil {
				break
			}
		}
		return err
	}, nil
}

func ask[T any](ctx context.Context, a *asker, call func(*client.Hints) (T, error)) (answer T, err error) {
	service, err := a.service(ctx)
	if err != nil {
		return answer, err
	}
	return errand.Ask(service, call)
}
