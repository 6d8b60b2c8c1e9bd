package node

// The limits on a daemon's settings. docs/limits.md lists them.

import (
	"cmp"
	"fmt"
)

const (
	// maxSpareConns bounds each listener's connections that have no admitted request.
	maxSpareConns = 256

	maxSources = 256
	maxModels  = 4096
	maxHints   = 16
	maxAliases = 10_000
)

func (cfg Config) checkLists() error {
	return cmp.Or(
		checkSourceCount(cfg.Sources),
		checkList("--hints", len(cfg.Hints), maxHints, "give one host name that has the addresses of all"),
		checkList("--hub-alias", len(cfg.HubAliases), maxAliases, "give an organisation, or *, one alias"),
		checkModels(cfg.Models),
	)
}

func checkSourceCount(sources []Source) error {
	return checkList("--source", len(sources), maxSources, "name a prefix above several of them")
}

func checkModels(models []string) error {
	return checkList("--models", len(models), maxModels, "keep the others with `stoke pull --pin`")
}

func checkList(flag string, length, most int, fix string) error {
	if length > most {
		return fmt.Errorf("%s has %d values, and the limit is %d; %s", flag, length, most, fix)
	}
	return nil
}
