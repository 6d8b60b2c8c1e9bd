//go:build real

package e2e

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/internal/util/child"
)

// Three nodes share one machine. Nothing outside the test's network namespace can reach them, so they need no munge.
const slurmConfig = `ClusterName=test
SlurmctldHost=%[2]s(192.0.2.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
StateSaveLocation=%[1]s/state
SlurmctldPidFile=%[1]s/slurmctld.pid
SlurmdSpoolDir=%[1]s/spool-%%n
SlurmdPidFile=%[1]s/%%n.pid
NodeName=gpu[1-3] NodeHostname=%[2]s NodeAddr=192.0.2.1 Port=[7001-7003] CPUs=1
PartitionName=all Nodes=gpu[1-3] Default=YES State=UP
`

func TestRealSlurmRunsAJobWhereItsModelIs(t *testing.T) {
	needRoot(t)
	for program, from := range map[string]string{"slurmctld": "slurmctld", "slurmd": "slurmd", "sbatch": "slurm-client", "ip": "iproute2"} {
		needProgram(t, program, "the "+from+" package")
	}
	netns, dir, share := fmt.Sprint("stoke-slurm-", os.Getpid()), scratch(t), scratch(t)
	t.Cleanup(func() { _ = exec.Command("ip", "netns", "del", netns).Run() })
	shell(t, `ip netns add $1; ip -n $1 link set lo up; ip -n $1 addr add 192.0.2.1/32 dev lo`, netns)
	host := strings.TrimSpace(shell(t, "hostname -s"))
	check(t, os.WriteFile(dir+"/slurm.conf", fmt.Appendf(nil, slurmConfig, dir, host), 0o600))
	shell(t, `mkdir -p "$1/org/name"; echo weights >"$1/org/name/model.gguf"; ln -s "$3" "$2/stoke"`, share, dir, stoke)
	env := []string{
		"SLURM_CONF=" + dir + "/slurm.conf", "PATH=" + dir + ":" + os.Getenv("PATH"),
		"STOKE_SOURCE=file://" + share, "STOKE_HINTS=http://127.0.0.1:7070",
	}
	inside := func(ctx context.Context, args ...string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, "nsenter", append([]string{"--net=/run/netns/" + netns}, args...)...)
		cmd.Env = child.Environ(env...)
		cmd.Dir = dir
		return cmd
	}
	background := func(args ...string) {
		p, err := child.Start(inside(context.Background(), args...))
		check(t, err)
		t.Cleanup(func() {
			p.Kill()
			if t.Failed() {
				t.Logf("%s said:\n%s", args, tail(p.Log()))
			}
		})
	}
	background(stoke, "hints")
	background("slurmctld", "-D")
	var nodes []*node
	for _, name := range []string{"gpu1", "gpu2", "gpu3"} {
		background("slurmd", "-D", "-N", name)
		n := newNode(t, "", "--node", name)
		n.netns, n.env = netns, append(n.env, env...)
		nodes = append(nodes, n.start())
		eventually(t, name+" has reported", n.reporting)
		check(t, os.Symlink(n.mount, dir+"/"+name))
	}
	eventually(t, "Slurm's nodes are idle", func() bool {
		out, _ := inside(t.Context(), "sinfo", "--noheader", "--format", "%D %t").Output()
		return string(out) == "3 idle\n"
	})

	nodes[2].run("pull", "org/name")
	job := "#!/bin/sh\necho $SLURM_JOB_NODELIST $(cat $SLURMD_NODENAME/org/name/model.gguf) >result.new && mv result.new result\n"
	check(t, os.WriteFile(dir+"/job.sh", []byte(job), 0o700))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	if out, err := inside(ctx, "sh", "-ec", slurmRecipe(t)).CombinedOutput(); err != nil {
		t.Fatalf("the recipe gave %v: %s", err, out)
	}
	var result []byte
	eventually(t, "the job has run, and its node is free", func() bool {
		result, _ = os.ReadFile(dir + "/result")
		queued, err := inside(t.Context(), "squeue", "--noheader").Output()
		return len(result) > 0 && err == nil && len(queued) == 0
	})
	if string(result) != "gpu3 weights\n" {
		t.Errorf("the job's nodes and what it read are %q", result)
	}
}

// slurmRecipe gives the manual's commands.
func slurmRecipe(t *testing.T) string {
	page, err := os.ReadFile("../docs/recipes.md")
	check(t, err)
	_, section, _ := strings.Cut(string(page), "## Slurm")
	_, commands, _ := strings.Cut(section, "```sh\n")
	commands, _, _ = strings.Cut(commands, "```")
	return commands
}
