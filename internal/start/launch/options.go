package launch

import (
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/pflag"

	"stoke.dev/stoke/internal/util/config"
	"stoke.dev/stoke/internal/util/secure"
	"stoke.dev/stoke/internal/util/units"
)

// DefaultTempDir is not TMPDIR, which may differ at each start, or be in memory.
const DefaultTempDir = "/var/tmp"

// Options say what to run.
type Options struct {
	Model   string
	Command []string

	socket, tokenFile, token string
	socketIsGiven            bool
	ready                    *url.URL
	key, mount, tempDir      string
	eventsFile               string
	literal                  bool
	timeout                  time.Duration
}

// Flags declares the flags of `stoke run`. Call Complete once they have been parsed.
func Flags(flags *pflag.FlagSet, defaultSocket string) *Options {
	o := &Options{}
	flags.SortFlags = false
	config.Var(flags, &o.ready, "ready", "url", "", ParseReady, "save the start cache when this answers 200, or a tcp:// one connects")
	flags.StringVar(&o.key, "key", "", "keep a start cache apart from those with another text, such as an image's digest")
	flags.BoolVar(&o.literal, "literal", false, "leave {} in the command as it is")
	flags.StringVar(&o.mount, "mount", "", "the mount as the command sees it, if the daemon has it elsewhere")
	flags.StringVar(&o.tempDir, "temp-dir", DefaultTempDir, "where start caches are unpacked; keep it the same at each start")
	config.Var(flags, &o.timeout, "timeout", "duration", "30s", parseTimeout, "run without a start cache if it takes longer to get")
	flags.StringVar(&o.eventsFile, "events", "", "also write what happens to this file, as lines of JSON")
	flags.StringVar(&o.socket, "socket", defaultSocket, "the daemon's control socket")
	flags.StringVar(&o.tokenFile, "token-file", "", "call with the token in this file, and not as your user")
	return o
}

func parseTimeout(text string) (time.Duration, error) {
	limit, err := units.ParseDuration(text)
	if err == nil && limit <= 0 {
		return 0, errors.New("it must be above zero, like 30s")
	}
	return limit, err
}

// ParseReady reads the URL that says when an engine is ready. It is nil for no text.
func ParseReady(text string) (*url.URL, error) {
	if text == "" {
		return nil, nil
	}
	u, err := url.Parse(text)
	isKnown := err == nil && slices.Contains([]string{"http", "https", "tcp"}, u.Scheme)
	if !isKnown || u.Host == "" || u.Scheme == "tcp" && u.Port() == "" {
		return nil, errors.New("write it like http://127.0.0.1:8000/health, or tcp://127.0.0.1:8000")
	}
	return u, nil
}

// SplitArguments reads MODEL -- COMMAND.
func SplitArguments(flags *pflag.FlagSet) (model string, command []string, err error) {
	args, dash := flags.Args(), flags.ArgsLenAtDash()
	switch {
	case len(args) == 0 || dash == 0:
		return "", nil, errors.New("MODEL is missing; write it like MODEL -- vllm serve {}")
	case dash != 1 || len(args) == 1:
		return "", nil, errors.New("the command must follow the model and a --, like MODEL -- vllm serve {}")
	}
	return args[0], args[1:], nil
}

// Complete takes the arguments, and says what is wrong with how the command was called.
func (o *Options) Complete(flags *pflag.FlagSet) (err error) {
	o.Model, o.Command, err = SplitArguments(flags)
	if err != nil {
		return err
	}
	o.socketIsGiven = flags.Changed("socket")
	o.tempDir, err = filepath.Abs(o.tempDir)
	if err != nil || o.tokenFile == "" {
		return err
	}
	o.token, err = secure.ReadToken(o.tokenFile)
	if err != nil {
		return fmt.Errorf("--token-file: %w", err)
	}
	return nil
}
