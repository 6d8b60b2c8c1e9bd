package main

import (
	"cmp"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/util/units"
)

func gpuCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "gpu", Short: "Devices, and the models resident on them and in RAM", Args: takes(),
		RunE: func(*cobra.Command, []string) error { return usagef("name a command: ls, load, unload or declare") },
	}
	cmd.AddCommand(gpuLsCommand(), gpuLoadCommand(), gpuUnloadCommand(), gpuDeclareCommand())
	return cmd
}

const deviceHelp = "cpu, cuda:N or a GPU's UUID"

func gpuLsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "ls", Short: "List the GPUs, and what is resident", Args: takes()}
	r := newRemote(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		list, err := r.node().Residents(cmd.Context())
		if err != nil {
			return err
		}
		return r.print(list, func(w io.Writer) {
			printGPUs(w, list.GPUs)
			if list.NoGPUs != "" {
				fmt.Fprintf(w, "This node has no GPUs: %s.\n", list.NoGPUs)
			} else if len(list.GPUs) == 0 {
				fmt.Fprintln(w, "This node has no GPUs.")
			}
			fmt.Fprintln(w)
			printResidents(w, list.Residents...)
		})
	}
	return cmd
}

func printGPUs(w io.Writer, gpus []api.GPU) {
	for _, g := range gpus {
		free, busy := "an unknown part", ""
		if g.FreeBytes != nil {
			free = units.Size(*g.FreeBytes)
		}
		if g.Utilization != nil {
			busy = fmt.Sprintf(", %d%% busy", *g.Utilization)
		}
		fmt.Fprintf(w, "GPU\t%s (%s, %s): %s of %s free%s\n", g.UUID, g.Name, g.Kind, free, units.Size(g.TotalBytes), busy)
	}
}

func printResidents(w io.Writer, list ...api.Resident) {
	if len(list) == 0 {
		fmt.Fprintln(w, "Nothing is resident. Run `stoke gpu load MODEL`, or `stoke pull MODEL --to memory`.")
		return
	}
	fmt.Fprintln(w, "MODEL\tREVISION\tVARIANT\tDEVICE\tSIZE\tPRIORITY\tSTATE")
	for _, r := range list {
		state := count(r.Leases, "lease")
		if r.Loading {
			state = "loading"
		} else if r.External {
			state = "held by another process"
		} else if r.Condemned {
			state = "damaged; restart its " + count(r.Leases, "reader")
		}
		if r.Namespace != "" {
			state += ", for the namespace " + plain(r.Namespace)
		}
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\t%d\t%s\n", plain(r.Model), shortRevision(r.Revision), cmp.Or(r.Variant, "-"),
			r.Device, units.Size(r.Bytes), r.Priority, state)
	}
}

func gpuLoadCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "load MODEL", Short: "Make a model resident, so that replicas attach to it", Args: takes("MODEL")}
	r := newRemote(cmd)
	var req api.ResidentRequest
	cmd.Flags().StringVar(&req.Device, "device", "cuda:0", deviceHelp)
	cmd.Flags().IntVar(&req.Rank, "rank", 0, "load only this tensor-parallel rank's slices, counting from 0")
	cmd.Flags().IntVar(&req.Ranks, "ranks", 1, "how many ranks there are")
	priority := cmd.Flags().Int("priority", 0, "idle models with a lower one are evicted first")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		req.Model = args[0]
		if cmd.Flags().Changed("priority") {
			req.Priority = priority
		}
		resident, err := r.node().Load(cmd.Context(), req)
		if err != nil {
			return err
		}
		return r.print(resident, func(w io.Writer) { printResidents(w, resident) })
	}
	return cmd
}

func gpuUnloadCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "unload MODEL", Short: "Free a model's memory; its files stay cached", Args: takes("MODEL")}
	r := newRemote(cmd)
	var req api.ResidentRequest
	cmd.Flags().StringVar(&req.Device, "device", "", "only on "+deviceHelp)
	cmd.Flags().StringVar(&req.Variant, "variant", "", "only this variant")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		req.Model = args[0]
		freed, err := r.node().Unload(cmd.Context(), req)
		if err != nil {
			return err
		}
		return r.print(freed, func(w io.Writer) {
			for _, resident := range freed.Residents {
				fmt.Fprintf(w, "%s is unloaded from %s; that freed %s\n", plain(resident.Model), resident.Device, units.Size(resident.Bytes))
			}
		})
	}
	return cmd
}

func gpuDeclareCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "declare MODEL --pid PID",
		Short: "Count a model that another process loaded as resident, while that lives",
		Args:  takes("MODEL"),
	}
	r := newRemote(cmd)
	var req api.ResidentRequest
	cmd.Flags().StringVar(&req.Device, "device", "cuda:0", deviceHelp)
	cmd.Flags().IntVar(&req.PID, "pid", 0, "the process")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		req.Model = args[0]
		if req.PID <= 0 {
			return usagef("--pid is missing")
		}
		resident, err := r.node().Declare(cmd.Context(), req)
		if err != nil {
			return err
		}
		return r.print(resident, func(w io.Writer) { printResidents(w, resident) })
	}
	return cmd
}
