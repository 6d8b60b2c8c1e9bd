package placement

import (
	"errors"
	"strings"
	"testing"

	"stoke.dev/stoke/api"
)

// rolledOut has "old" with the first revision, and "new" with the second.
func rolledOut(more ...api.Report) *Fleet {
	latest := has(api.TierDisk, 10)
	latest.Revision = rev2
	latest.Confirmed = now
	return fleetOf(append(more, report("old", has(api.TierDisk, 10)), report("new", latest))...)
}

func mustUse(t *testing.T, f *Fleet, req api.UseRequest) api.Choice {
	t.Helper()
	chosen, err := f.Use(req, now)
	if err != nil {
		t.Fatal(err)
	}
	return chosen.Choice
}

func TestPlacementFollowsTheLatestChoice(t *testing.T) {
	f := rolledOut()
	back := mustUse(t, f, api.UseRequest{Model: "m@" + rev1[:8]})
	expect(t, f.Locality("m", 0, now).Revision, rev1)

	knows := report("knows")
	knows.Choices = []api.Choice{back}
	expect(t, rolledOut(knows).Locality("m", 0, now).Revision, rev1) // A service that has restarted.

	mustUse(t, f, api.UseRequest{Model: "m", Latest: true}) // At the same moment by the clock.
	f.Apply(knows, now)
	expect(t, f.Locality("m", 0, now).Revision, rev2)
}

func TestARefusedChoiceChangesNothing(t *testing.T) {
	f := rolledOut()
	for req, words := range map[api.UseRequest]string{
		{Model: "m"}:                       "names no revision",
		{Model: "m@" + rev1 + "/q4.gguf"}:  "leave that out",
		{Model: "m@" + rev1, Latest: true}: "one of the two",
		{Model: "typo", Latest: true}:      "no node knows",
		{Model: "m@33333333"}:              "no node has",
	} {
		if _, err := f.Use(req, now); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("%+v gave %v", req, err)
		}
	}
	back := api.UseRequest{Model: "m@" + rev1}
	if _, err := f.Use(back, now.Add(Silence)); !errors.Is(err, ErrNotHeld) {
		t.Errorf("with its holder silent, it gave %v", err)
	}
	f.Apply(report("old", has(api.TierPartial, 9)), now)
	if _, err := f.Use(back, now); !errors.Is(err, ErrNotHeld) {
		t.Errorf("with a part of it gone, it gave %v", err)
	}
	list, _ := f.Choices()
	expect(t, list, "[]")
}

func TestADrainsCopyGoesToANodeThatCanConfirmIt(t *testing.T) {
	leaving, upgraded := report("leaving", has(api.TierDisk, 10)), report("upgraded")
	leaving.Draining = true
	upgraded.ChoicesDigest = "none"
	f := fleetOf(leaving, report("released", has(api.TierPartial, 9)), upgraded)
	chosen, _ := f.Prewarm(api.PrewarmRequest{Model: "m", PullOptions: api.PullOptions{Task: "t", FromPeers: true}}, now)
	expect(t, chosen.Nodes[0].Node, "upgraded")
	chosen, _ = f.Prewarm(api.PrewarmRequest{Model: "m", Count: 3, PullOptions: api.PullOptions{Task: "t"}}, now)
	expect(t, len(chosen.Nodes), "2")
}
