package service

// What a name, a pattern, a rule and a table of tensors may cost. docs/limits.md lists these.

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"regexp/syntax"
	"strings"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/model"
	"stoke.dev/stoke/internal/engine/weights"
)

const (
	maxNameBytes  = 2048 // An object's key has up to 1,024, and a name adds a source and a revision.
	maxNameLevels = 64
	maxWordBytes  = 128 // A device or a variant.

	maxPatternBytes = 8 << 10 // Those of one pull.
	maxAlternatives = 256     // That they stand for. Each is tried on every file.

	maxRules     = 64
	maxRuleBytes = 256
	maxRuleSteps = 4000 // Of one request's compiled rules. Each may be taken at each byte of a tensor's name.

	// MaxTensors is the most that can be published as one variant. The largest open checkpoints have about 140,000.
	MaxTensors = 150_000
	// MaxTableBytes is for the tables of all published variants, by TableBytes.
	MaxTableBytes = 40 << 20

	maxCustomArenas = 1024 // Those that are published, declared or sliced.
	maxSlices       = 64   // Of one model, for one tenant. Each has a table of all its tensors.
)

// What things take in memory, in bytes.
const (
	modelCost     = 256 // A row of the store's list.
	fileCost      = 128 // A file in a plan.
	tensorCost    = 192 // Besides its name and shape.
	rulesCost     = 256 << 10
	residentsCost = 1 << 20
	usageCost     = 512 << 10
	fetchesCost   = 1 << 20
)

// CheckName refuses a path under the mount, or a part of one, that is past the limits.
func CheckName(what, name string) error {
	if len(name) > maxNameBytes || strings.Count(name, "/") >= maxNameLevels {
		return errorf(Invalid, "the %s %.40q is past the limit of %d bytes and %d levels; check it", what, name, maxNameBytes, maxNameLevels)
	}
	return nil
}

func checkWord(what, word string) error {
	if len(word) > maxWordBytes {
		return errorf(Invalid, "the %s %.40q is past the limit of %d bytes; check it", what, word, maxWordBytes)
	}
	return nil
}

// checkPatterns judges a pull's patterns together. model.NewGlobs has judged each.
func checkPatterns(include, exclude model.Globs) error {
	bytes := 0
	alternatives := 0
	for _, pattern := range append(include.List(), exclude.List()...) {
		bytes += len(pattern)
		alternatives += alternativesOf(pattern)
	}
	if bytes > maxPatternBytes || alternatives > maxAlternatives {
		return errorf(Invalid, "the patterns are past the limit of %d bytes and %d alternatives in all, where {a,b}{c,d} is four; use a *",
			maxPatternBytes, maxAlternatives)
	}
	return nil
}

// alternativesOf multiplies the sizes of a pattern's {} groups. It errs high for nested or escaped ones.
func alternativesOf(pattern string) int {
	product := 1
	for _, group := range strings.Split(pattern, "{")[1:] {
		product *= 1 + strings.Count(group, ",")
	}
	return product
}

// checkResident refuses what is past the limits in a request for an arena, whatever its model.
func checkResident(req api.ResidentRequest) error {
	if err := checkWord("device", req.Device); err != nil {
		return err
	}
	if err := checkWord("variant", req.Variant); err != nil {
		return err
	}
	return checkRules(req.Rules)
}

func checkRules(rules []api.SliceRule) error {
	if len(rules) > maxRules {
		return errorf(Invalid, "there are %d rules, and the limit is %d; join some with |", len(rules), maxRules)
	}
	steps := 0
	for _, rule := range rules {
		if len(rule.Match) > maxRuleBytes {
			return errorf(Invalid, "the rule %.40q is past the limit of %d bytes; split it", rule.Match, maxRuleBytes)
		}
		parsed, err := syntax.Parse(rule.Match, syntax.Perl)
		if err != nil {
			continue // The memory tiers say what is wrong with it.
		}
		steps += stepsOf(parsed)
		if steps > maxRuleSteps {
			return errorf(Invalid, "the rules are past the limit of %d steps, at %.40q; use + in place of a large {n}", maxRuleSteps, rule.Match)
		}
	}
	return nil
}

// stepsOf is about the size of an expression's program, without compiling it: a{1000} has a thousand.
func stepsOf(re *syntax.Regexp) int {
	steps := max(1, len(re.Rune))
	for _, sub := range re.Sub {
		steps += stepsOf(sub)
	}
	if re.Op == syntax.OpRepeat {
		steps *= max(1, re.Min, re.Max)
	}
	return steps
}

// A table stands for the tensors of a published variant. Variants whose tables are equal share one.
type table struct {
	digest [sha256.Size]byte
	cost   int64
}

// tableOf checks the tensors that a caller publishes, and gives the memory that their table takes.
func tableOf(tensors []api.Tensor) (table, error) {
	if len(tensors) > MaxTensors {
		return table{}, errorf(TooLarge, "there are %d tensors, and the limit is %d; publish them as several variants",
			len(tensors), MaxTensors)
	}
	var cost int64
	hash := sha256.New()
	for _, t := range tensors {
		if len(t.Name)+len(t.Component) > weights.MaxNameBytes || len(t.Shape) > weights.MaxDims {
			return table{}, errorf(Invalid, "the tensor %.40q is past the limit of %d bytes in a name, and %d dimensions; change it",
				t.Name, weights.MaxNameBytes, weights.MaxDims)
		}
		cost += TableBytes(t)
		fmt.Fprintf(hash, "%q%q%q%d", t.Name, t.DType, t.Component, t.Shape)
	}
	return table{[sha256.Size]byte(hash.Sum(nil)), cost}, nil
}

// TableBytes is about the memory that a published tensor's description takes.
func TableBytes(t api.Tensor) int64 {
	return int64(tensorCost + len(t.Name) + len(t.Component) + 8*cap(t.Shape))
}

// roomForTableLocked refuses a table that does not fit beside those of the variants that are still resident.
func (s *Service) roomForTableLocked(added table) error {
	resident := map[gpuload.Key]bool{}
	for _, r := range s.memory.Residents() {
		resident[r.Key] = resident[r.Key] || !r.External
	}
	maps.DeleteFunc(s.tables, func(key gpuload.Key, _ table) bool { return !resident[key] })
	cost := added.cost
	counted := map[table]bool{added: true}
	for _, other := range s.tables {
		if !counted[other] {
			counted[other] = true
			cost += other.cost
		}
	}
	if cost > MaxTableBytes {
		return errorf(Busy, "the tables of published tensors would pass their limit of %d MiB; `stoke gpu unload` a variant, or publish fewer",
			MaxTableBytes>>20)
	}
	return nil
}

// roomForArena bounds the arenas of a caller's own design. They may hold almost no bytes,
// so the budgets of the memory tiers do not.
func (s *Service) roomForArena(req gpuload.Request) error {
	custom := 0
	slices := 0
	for _, r := range s.memory.Residents() {
		if r.Variant != "" || r.External {
			custom++
		}
		isSlice := r.Variant != "" && r.Checkpoint != "" && !r.External
		if isSlice && r.Model == req.Checkpoint.Model && r.Tenant == req.Tenant {
			slices++
		}
	}
	if custom >= maxCustomArenas {
		return errorf(Busy, "the node is at its limit of %d published, declared and sliced arenas; `stoke gpu unload` some", maxCustomArenas)
	}
	if req.Slicing.Ranks > 1 && slices >= maxSlices {
		return errorf(Busy, "%s is at its limit of %d sliced arenas; `stoke gpu unload` it", req.Checkpoint.Model, maxSlices)
	}
	return nil
}

// A Reserve takes memory until the request that ctx belongs to has been answered. It may wait a while.
type Reserve func(ctx context.Context, bytes int64) error

// take gives a refusal as a Busy error. A nil Reserve has no limit.
func (r Reserve) take(ctx context.Context, bytes int64) error {
	if r == nil {
		return nil
	}
	if err := r(ctx, bytes); err != nil {
		return &Error{Busy, err.Error()}
	}
	return nil
}
