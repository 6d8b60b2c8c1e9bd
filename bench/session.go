package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/client"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/util/child"
)

// A session is one tool, started with an empty cache in a folder of its own.
type session struct {
	Peer
	c      *comparison
	root   string
	dir    string // The model's folder.
	server *child.Process
	node   *client.Node // Only Stoke has one.
	filled bool         // A download has run.
}

func (s *session) mountDir() string { return filepath.Join(s.root, "mount") }
func (s *session) cacheDir() string { return filepath.Join(s.root, "cache") }

// start gives a session that needs its close even after an error.
func (c *comparison) start(ctx context.Context, p Peer) (s *session, err error) {
	s = &session{Peer: p, c: c}
	s.root, err = os.MkdirTemp(c.work, "")
	if err != nil {
		return s, err
	}
	if err := errors.Join(os.Mkdir(s.mountDir(), 0o755), os.Mkdir(s.cacheDir(), 0o700)); err != nil {
		return s, err
	}
	s.dir = s.cacheDir()
	if p.Mount == "" {
		return s, nil
	}
	s.dir = filepath.Join(s.mountDir(), modelName)
	s.server, err = child.Start(s.command())
	if err != nil {
		return s, err
	}
	if err := s.server.Ready(ctx, s.isMounted); err != nil {
		return s, fmt.Errorf("its mount command must stay in the foreground, and %w", err)
	}
	if p.Name == stokeName {
		s.node = client.NewNode(s.socket())
		err = s.server.Ready(ctx, func() bool { _, err := s.node.Status(ctx); return err == nil })
	}
	return s, err
}

// socket is outside root, whose path may be too long for one.
func (s *session) socket() string { return filepath.Join(s.c.sockets, filepath.Base(s.root)) }

func (s *session) command() *exec.Cmd {
	values := map[string]string{
		"endpoint": s.c.origin.URL, "bucket": s3stub.Bucket, "model": modelName, "mount": s.mountDir(), "cache": s.cacheDir(), "dir": s.dir,
		"stoke": s.c.Stoke, "socket": s.socket(),
	}
	fill := func(text string, quote func(string) string) string {
		return placeholder.ReplaceAllStringFunc(text, func(word string) string {
			if value, ok := values[strings.Trim(word, "{}")]; ok {
				return quote(value)
			}
			return word
		})
	}
	cmd := exec.Command("sh", "-c", fill(s.Peer.command(), shellQuote))
	cmd.Env = child.Environ(slices.DeleteFunc(slices.Clone(s3stub.Env), func(v string) bool { return strings.HasSuffix(v, "=") })...)
	cmd.Env = slices.DeleteFunc(cmd.Env, func(v string) bool { // Some tools take an empty value for a value.
		name, _, _ := strings.Cut(v, "=")
		return slices.Contains(s3stub.Env, name+"=")
	})
	if s.c.TLS { // The AWS SDKs, Go and OpenSSL, and curl each have their own.
		for _, name := range []string{"AWS_CA_BUNDLE", "SSL_CERT_FILE", "CURL_CA_BUNDLE"} {
			cmd.Env = append(cmd.Env, name+"="+s.c.certificateFile())
		}
	}
	for _, v := range s.Env {
		cmd.Env = append(cmd.Env, fill(v, func(value string) string { return value }))
	}
	return cmd
}

var shellSafe = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// shellQuote leaves a plain value bare, so that it also works inside the user's quotes.
func shellQuote(value string) string {
	if shellSafe.MatchString(value) {
		return value
	}
	return "'" + strings.ReplaceAll(value, "'", `'\''`) + "'"
}

// isMounted never asks the mount itself, which may be hung.
func (s *session) isMounted() bool {
	mounts, _ := mountinfo.GetMounts(mountinfo.SingleEntryFilter(s.mountDir())) // With no table, none is known.
	return len(mounts) > 0
}

// measure runs one load. A download tool's first load begins with its download.
func (s *session) measure(ctx context.Context, pattern string) (*sample, error) {
	c := s.c
	c.origin.Reset()
	var got *sample
	var err error
	switch {
	case s.server != nil:
		got, err = c.load(ctx, c.workload, s.dir, pattern, s.server.PID(), nil)
	case s.filled:
		got, err = c.load(ctx, c.workload, s.dir, pattern, 0, nil)
	default:
		var usage Run
		got, err = c.load(ctx, c.workload, s.dir, pattern, 0, func(ctx context.Context) error { return s.download(ctx, &usage) })
		if err == nil {
			got.CPUSeconds, got.PeakMemoryBytes = usage.CPUSeconds, usage.PeakMemoryBytes
		}
	}
	if err != nil {
		return nil, err
	}
	var fetches []api.Fetch
	for _, r := range c.origin.Requests() {
		if !strings.HasPrefix(r.Key, otherName) {
			got.OriginRequests, got.OriginBytes = got.OriginRequests+1, got.OriginBytes+r.Bytes
			fetches = append(fetches, api.Fetch{Path: r.Key, Offset: r.Offset, Bytes: r.Bytes, Start: r.Start, End: cmp.Or(r.End, time.Now())})
		}
	}
	got.addFetches(c.workload, modelName, fetches)
	return got, nil
}

func (s *session) download(ctx context.Context, usage *Run) error {
	s.filled = true
	if s.Name == localName {
		return s.copyModel()
	}
	process, err := child.Start(s.command())
	if err != nil {
		return err
	}
	stop := watch(process.PID())
	err = process.Wait(ctx)
	_, usage.PeakMemoryBytes = stop()
	if err == nil {
		usage.CPUSeconds = process.CPU().Seconds()
	}
	return err
}

// copyModel writes plain local files.
func (s *session) copyModel() error {
	for name, content := range s.c.files {
		f, err := os.Create(filepath.Join(s.dir, name))
		if err != nil {
			return err
		}
		_, err = io.CopyBuffer(struct{ io.Writer }{f}, content.Reader(), make([]byte, 4<<20))
		if err := errors.Join(err, f.Sync(), f.Close()); err != nil {
			return err
		}
	}
	return nil
}

// prime has the tool read the whole model once, so that it is in the page cache.
func (s *session) prime(ctx context.Context) error {
	if s.server == nil && !s.filled {
		if err := s.download(ctx, &Run{}); err != nil {
			return err
		}
	}
	_, err := s.c.sum(ctx, s.dir)
	return err
}

// dropPages leaves the model on disk only, as far as the tool keeps it there.
func (s *session) dropPages(ctx context.Context) error {
	if s.node != nil {
		if _, err := s.node.DropPages(ctx, modelName); err != nil {
			return err
		}
	} else {
		dropTree(s.cacheDir())
	}
	return s.c.drop(s.dir)
}

// close leaves no process, mount or file.
func (s *session) close() error {
	if s.server != nil {
		if s.isMounted() && unix.Unmount(s.mountDir(), unix.MNT_DETACH) != nil {
			_ = exec.Command("fusermount3", "-uz", s.mountDir()).Run() // Checked below.
		}
		s.server.Kill()
	}
	if s.root == "" {
		return nil
	} else if s.isMounted() {
		return fmt.Errorf("%s is still mounted; run `umount -l` on it, and delete %s", s.mountDir(), s.c.work)
	}
	return os.RemoveAll(s.root)
}
