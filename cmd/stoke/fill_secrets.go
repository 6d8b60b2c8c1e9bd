package main

import (
	"log/slog"

	"github.com/spf13/cobra"

	"stoke.dev/stoke/internal/node"
)

// fillSecretsCommand is hidden, since only the chart's job runs it.
func fillSecretsCommand() *cobra.Command {
	var names node.Secrets
	cmd := &cobra.Command{
		Use: "fill-secrets NAMESPACE SECRET HOST [WEBHOOK]", Short: "Give the chart's Secret a token and a certificate", Hidden: true,
		Args: takes("NAMESPACE", "SECRET", "HOST", "[WEBHOOK]"),
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		names.Namespace, names.Secret, names.Host, names.Webhook = args[0], args[1], args[2], optional(args[3:])
		return node.FillSecrets(cmd.Context(), names, slog.Default())
	}
	return cmd
}
