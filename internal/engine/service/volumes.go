package service

import (
	"context"
	"errors"
	"path/filepath"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/tenant"
)

// HoldVolume gives the absolute path of a volume's revision, as Store.HoldVolume does. Where
// there are tenants, the pod's namespace must be in one that may read the model.
// With attach, the volume has a socket, whose calls a Pod answers.
func (s *Service) HoldVolume(ctx context.Context, volume, namespace, given string, attach bool) (string, error) {
	name, err := s.path(given)
	if err != nil {
		return "", err
	}
	mount := s.opts.Daemon.Mount()
	if mount.Mode == api.ModeNone {
		return "", &Error{Unavailable, mount.Reason}
	}
	pod := s.callerOf(namespace)
	refused := errorf(Forbidden, "pods in the namespace %q may not read %s; add the namespace to a tenant that may", namespace, name)
	name, err = s.admit(ctx, pod, tenant.Reader, name)
	if denial, ok := errors.AsType[*Error](err); ok && denial.Kind == Forbidden {
		return "", refused
	}
	if err != nil {
		return "", err
	}
	var attachFor string
	if attach {
		attachFor = namespace
	}
	revision, err := s.store.HoldVolume(ctx, volume, name, attachFor)
	if err != nil {
		return "", classify(err)
	}
	if !pod.May(tenant.Reader, revision) { // The model's root has just moved.
		return "", errors.Join(refused, s.ReleaseVolume(volume))
	}
	return filepath.Join(mount.Path, revision), nil
}

// ReleaseVolume ends a volume's hold, if it has one.
func (s *Service) ReleaseVolume(volume string) error { return s.store.ReleaseVolume(volume) }

// Volumes gives the volumes that have a hold, and whether each has a socket.
func (s *Service) Volumes() map[string]bool { return s.store.Volumes() }

func (s *Service) callerOf(namespace string) tenant.Caller {
	if tenants := s.opts.Tenants(); len(tenants.Tenants) > 0 {
		return tenants.Namespace(namespace)
	}
	return wholeNodeReader
}
