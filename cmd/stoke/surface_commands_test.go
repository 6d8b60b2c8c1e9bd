package main

// Commands, flags, STOKE_ variables and config keys.

import (
	"fmt"
	"go/ast"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"stoke.dev/stoke/internal/util/config"
)

// publicCommands gives a new tree's commands, by their paths. Hidden ones are Stoke's own.
func publicCommands() map[string]*cobra.Command {
	found := map[string]*cobra.Command{}
	var visit func(*cobra.Command)
	visit = func(cmd *cobra.Command) {
		if cmd.Hidden {
			return
		}
		cmd.InitDefaultVersionFlag()
		cmd.Flags().AddFlagSet(cmd.PersistentFlags())
		cmd.Flags().AddFlagSet(cmd.InheritedFlags())
		found[cmd.CommandPath()] = cmd
		for _, sub := range cmd.Commands() {
			visit(sub)
		}
	}
	visit(newRoot())
	return found
}

func (s surface) addCommands(t *testing.T) {
	for _, setting := range os.Environ() {
		name, _, _ := strings.Cut(setting, "=")
		if strings.HasPrefix(name, "STOKE_") {
			t.Setenv(name, "")
		}
	}
	for path, cmd := range publicCommands() {
		s.add("command", path)
		for _, alias := range cmd.Aliases {
			s.add("command", cmd.Parent().CommandPath(), alias)
		}
		s.addArguments(cmd)
		cmd.Flags().VisitAll(func(flag *pflag.Flag) { s.addFlag(t, cmd, flag) })
	}
}

// addArguments adds a line for each number of arguments that the command accepts.
func (s surface) addArguments(cmd *cobra.Command) {
	if !cmd.Runnable() {
		return
	}
	for n := range 4 {
		args := slices.Repeat([]string{"x"}, n)
		if cmd.ValidateArgs(args) == nil {
			s.add("arguments", cmd.CommandPath(), fmt.Sprint(n))
		}
	}
}

func (s surface) addFlag(t *testing.T, cmd *cobra.Command, flag *pflag.Flag) {
	path := cmd.CommandPath()
	s.add("flag", path, "--"+flag.Name, flag.Value.Type())
	if flag.Shorthand != "" {
		s.add("flag", path, "-"+flag.Shorthand, "is", "--"+flag.Name)
	}
	if !cmd.Runnable() {
		return
	}
	variable := config.EnvName(flag.Name)
	if readsVariable(t, path, flag.Name, variable) {
		s.add("variable", path, variable)
	}
	hasFile := cmd.Flags().Lookup(config.FileFlag) != nil
	if hasFile && readsKey(t, path, flag.Name) {
		s.add("key", path, flag.Name)
	}
}

// readsVariable reports whether a variable reaches a flag's parser, which takes it or refuses it.
func readsVariable(t *testing.T, path, flag, variable string) bool {
	cmd := publicCommands()[path]
	t.Setenv(variable, "x")
	err := applySettings(cmd)
	t.Setenv(variable, "")
	return err != nil || cmd.Flags().Changed(flag)
}

// readsKey reports whether the command's config file may have a key.
func readsKey(t *testing.T, path, key string) bool {
	cmd, file := publicCommands()[path], t.TempDir()+"/stoke.yaml"
	must(t, os.WriteFile(file, []byte(key+": x\n"), 0o600))
	must(t, cmd.Flags().Set(config.FileFlag, file))
	err := applySettings(cmd)
	if err != nil {
		return !strings.Contains(err.Error(), "unknown key")
	}
	return cmd.Flags().Changed(key)
}

// addNestedKeys adds the keys of the YAML that is not flags, such as a tenant's, under
// the package that reads it.
func (s surface) addNestedKeys(code codebase) {
	for _, pkg := range code {
		for _, call := range pkg.callsOf("(stoke.dev/stoke/internal/util/config.Node).Each", pkg.everything()...) {
			known, ok := pkg.valueOf(call.Args[0]).(*ast.CompositeLit)
			if !ok {
				continue
			}
			for _, key := range known.Elts {
				s.add("key", pkg.types.Name(), pkg.text(key))
			}
		}
	}
}

var variableName = regexp.MustCompile(`^STOKE_[A-Z0-9_]+$`)

// addNamedVariables adds the variables that the code reads by name, and not as a flag.
func (s surface) addNamedVariables(code codebase) {
	for _, name := range code.constants(variableName) {
		s.add("variable", name)
	}
}
