package service

// The ways to write a model's name, and who may use it.

import (
	"context"
	"path"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/engine/tenant"
)

// optionalPath gives a model's path under the mount, from any of the ways to write it.
// The mount's root is "".
func (s *Service) optionalPath(given string) (string, error) {
	if err := CheckName("model name", given); err != nil {
		return "", err
	}
	if slices.Contains(strings.Split(given, "/"), "..") {
		return "", errorf(Invalid, "the model name %q has a \"..\"; give its path under the mount", given)
	}
	name := path.Clean(given)
	if path.IsAbs(name) {
		mounts := s.opts.Mounts
		i := slices.IndexFunc(mounts, func(mount string) bool { return strings.HasPrefix(name+"/", mount+"/") })
		if i < 0 {
			return "", errorf(Invalid, "%s is not under the mount %s; give the model's path under it", given, mounts[0])
		}
		name = name[len(mounts[i]):]
	}
	return path.Join("/", name)[1:], nil
}

// path is optionalPath, and refuses the root.
func (s *Service) path(given string) (string, error) {
	name, err := s.optionalPath(given)
	if err == nil && name == "" {
		return "", errorf(Invalid, "no model is named; give its path under the mount, like llama/3.1-8b")
	}
	return name, err
}

// Paths gives each model's path under the mount.
func (s *Service) Paths(models []string) ([]string, error) {
	names := make([]string, len(models))
	for i, given := range models {
		name, err := s.path(given)
		if err != nil {
			return nil, err
		}
		names[i] = name
	}
	return names, nil
}

// name is path, if the caller has the role there.
func (s *Service) name(ctx context.Context, caller tenant.Caller, role tenant.Role, given string) (string, error) {
	name, err := s.path(given)
	if err != nil {
		return "", err
	}
	return s.admit(ctx, caller, role, name)
}

// optionalName is name, but any caller may name the root.
func (s *Service) optionalName(ctx context.Context, caller tenant.Caller, role tenant.Role, given string) (string, error) {
	name, err := s.optionalPath(given)
	if err != nil || name == "" {
		return "", err
	}
	return s.admit(ctx, caller, role, name)
}

// admit gives a path with its revision in full, if the caller has the role there.
func (s *Service) admit(ctx context.Context, caller tenant.Caller, role tenant.Role, name string) (string, error) {
	if !caller.May(role, name) {
		return "", s.authorize(ctx, caller, role, name)
	}
	name, err := s.store.Expand(ctx, name)
	if err != nil {
		return "", classify(err)
	}
	return name, s.authorize(ctx, caller, role, name)
}

// authorize judges the whole model, which may reach above the name, but only after the name:
// a stranger must not learn what exists.
func (s *Service) authorize(ctx context.Context, caller tenant.Caller, role tenant.Role, name string) error {
	if caller.Everywhere(role) {
		return nil
	}
	if caller.May(role, name) && caller.May(role, s.store.ModelOf(ctx, name)) {
		return nil
	}
	verb := "read"
	if role == tenant.Operator {
		verb = "change"
	}
	return errorf(Forbidden, "this caller's tenant may not %s %s; name a model that lies wholly under its prefixes", verb, name)
}
