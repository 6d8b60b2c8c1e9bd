// Package keeper lets a mount outlive the daemon behind it.
//
// A Keeper is a fusefs.Backend in a small process of its own. A daemon connects to
// its socket (Link) and answers its calls, passing cache files as descriptors. All
// that the kernel knows of lives in the keeper. While the daemon is away or hung, calls
// wait, and cached bytes of open files are read without it.
//
// One rule keeps a dead daemon's holds good: the keeper closes a connection, and
// welcomes the next daemon, only once it has finished with every hold taken over it.
// A daemon touches the cache only after its welcome.
package keeper

// The protocol. Each message is one frame:
//
//	| length: 4 bytes, little-endian | JSON |
//
// Descriptors travel with a frame's first byte, and its "fds" counts them.
//
//	daemon: hello {versions}          keeper: welcome {version, mount}, or {error}
//	daemon: ready {ttl} + sample      keeper: mounted {no_passthrough}, again at any change
//	keeper: OP {id, ...}              daemon: {id, ...}
//
// The id of an open names its file, and that of an await its hold, until "end",
// which also cancels a call. Both sides pass over fields that they do not know, and
// a daemon answers an unknown op with an error. An old keeper meets new daemons, so
// a daemon must go on offering every version that was ever released.
//
// The welcome names the highest version that both have. Version 2 adds bytes in shared memory, and views:
//
//	daemon: memory + memory           before ready
//	keeper: await {id, ...}           daemon: {id, pieces}
//	daemon: view {call, path, ...}    keeper: viewed {call} + view, or {error}
//
// The keeper also uses "space" to see whether a daemon is hung, so that must never wait for a source.

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/fusefs"
)

const (
	firstVersion  = 1
	sharedVersion = 2
)

var versions = []int{firstVersion, sharedVersion}

const (
	opHello   = "hello"
	opWelcome = "welcome"
	opReady   = "ready"
	opMounted = "mounted"
	opLookup  = "lookup"
	opList    = "list"
	opSpace   = "space"
	opOpen    = "open"
	opAwait   = "await"
	opIntact  = "intact"
	opEnd     = "end"
	opMemory  = "memory"
	opView    = "view"
	opViewed  = "viewed"
)

const (
	maxFrame   = 512 << 20 // A folder of a million long names.
	maxFiles   = 2
	writeLimit = 5 * time.Second
)

type message struct {
	Op   string `json:"op,omitempty"`
	ID   uint64 `json:"id,omitempty"`
	Of   uint64 `json:"of,omitempty"`   // The file or hold that the call is about.
	Call uint64 `json:"call,omitempty"` // In place of ID, for a call of the daemon's.

	Versions      []int         `json:"versions,omitempty"`
	Mount         string        `json:"mount,omitempty"`
	TTL           time.Duration `json:"ttl,omitempty"`
	NoPassthrough string        `json:"no_passthrough,omitempty"`

	Path    string `json:"path,omitempty"`
	Version string `json:"version,omitempty"`
	Sealed  bool   `json:"sealed,omitempty"`
	Warm    bool   `json:"warm,omitempty"`
	Direct  bool   `json:"direct,omitempty"`
	Own     bool   `json:"own,omitempty"`
	Again   bool   `json:"again,omitempty"` // The file was opened under an earlier daemon.
	User    uint32 `json:"user,omitempty"`  // Who opens it.
	PID     int    `json:"pid,omitempty"`
	Process string `json:"process,omitempty"`
	Off     int64  `json:"off,omitempty"`
	N       int64  `json:"n,omitempty"`
	Failed  bool   `json:"failed,omitempty"`

	Attrs  []attr  `json:"attrs,omitempty"`
	Pieces []Place `json:"pieces,omitempty"`
	Size   int64   `json:"size,omitempty"`
	Free   int64   `json:"free,omitempty"`
	Block  int64   `json:"block,omitempty"`
	Error  string  `json:"error,omitempty"`
	Kind   string  `json:"kind,omitempty"`

	FDs   int `json:"fds,omitempty"`
	files []*os.File
}

// A Place says where some of a hold's bytes are.
type Place struct {
	Size   int   `json:"n"`
	InFile bool  `json:"f,omitempty"` // They are in the cache file, at their own offset.
	Offset int64 `json:"o,omitempty"` // Or else here in the shared memory.
}

// attr is a fusefs.Attr, with names that are free of Go's.
type attr struct {
	Name    string    `json:"n,omitempty"`
	Dir     bool      `json:"d,omitempty"`
	Size    int64     `json:"s,omitempty"`
	ModTime time.Time `json:"t,omitzero"`
	Version string    `json:"v,omitempty"`
	Whole   bool      `json:"w,omitempty"`
	Epoch   int       `json:"e,omitempty"`
	SameAs  string    `json:"l,omitempty"`
}

var kinds = map[string]error{"not-exist": fs.ErrNotExist, "stale": fusefs.ErrStale}

func failure(err error) *message {
	m := &message{Error: err.Error()}
	for kind, target := range kinds {
		if errors.Is(err, target) {
			m.Kind = kind
		}
	}
	return m
}

func (m *message) err() error {
	if kind := kinds[m.Kind]; kind != nil {
		return fmt.Errorf("%w (%s)", kind, m.Error)
	}
	if m.Error != "" {
		return errors.New(m.Error)
	}
	return nil
}

func (m *message) closeFiles() { closeAll(m.files) }

// closeAll passes over nil files.
func closeAll(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}

// A wire is one connection. Any number may send, and one receives.
type wire struct {
	conn    *net.UnixConn
	sending sync.Mutex // Held for a whole frame. Guards broken.
	broken  error      // Why a frame could not be sent.

	in      []byte // Received, and not yet parsed.
	buf     [32 << 10]byte
	control []byte
	files   []*os.File
}

func newWire(conn *net.UnixConn) *wire {
	return &wire{conn: conn, control: make([]byte, unix.CmsgSpace(4*maxFiles))}
}

// send leaves m's files open. A failure ends the connection, since half a frame may
// have been sent.
func (w *wire) send(m *message) error {
	m.FDs = len(m.files)
	body, err := json.Marshal(m)
	if err != nil {
		return err
	}
	frame := binary.LittleEndian.AppendUint32(make([]byte, 0, 4+len(body)), uint32(len(body)))
	frame = append(frame, body...)
	var fds []int
	for _, f := range m.files {
		fds = append(fds, int(f.Fd()))
	}
	var rights []byte
	if fds != nil {
		rights = unix.UnixRights(fds...)
	}
	w.sending.Lock()
	defer w.sending.Unlock()
	if w.broken != nil {
		return w.broken
	}
	_ = w.conn.SetWriteDeadline(time.Now().Add(writeLimit)) // If it is closed, the write says so.
	n, _, err := w.conn.WriteMsgUnix(frame, rights, nil)
	if err == nil && n < len(frame) {
		_, err = w.conn.Write(frame[n:])
	}
	w.broken = err
	return err
}

func (w *wire) receive() (*message, error) {
	for {
		m, used, err := parse(w.in)
		if err != nil {
			return nil, err
		}
		if m != nil {
			w.in = w.in[used:]
			if m.FDs > len(w.files) {
				return nil, errors.New("a descriptor was lost; raise the limit on open files")
			}
			m.files = w.files[:m.FDs:m.FDs]
			w.files = w.files[m.FDs:]
			return m, nil
		}
		n, controlBytes, _, _, err := w.conn.ReadMsgUnix(w.buf[:], w.control)
		if err != nil {
			return nil, err
		}
		w.in = append(w.in, w.buf[:n]...)
		controls, _ := unix.ParseSocketControlMessage(w.control[:controlBytes]) // A lost descriptor shows when its frame is parsed.
		for _, control := range controls {
			fds, _ := unix.ParseUnixRights(&control)
			for _, fd := range fds {
				w.files = append(w.files, os.NewFile(uintptr(fd), "cache file"))
			}
		}
	}
}

var errNotProtocol = errors.New("the other end does not speak the keeper's protocol")

// parse gives nil until in holds a whole frame.
func parse(in []byte) (m *message, used int, err error) {
	if len(in) < 4 {
		return nil, 0, nil
	}
	size := binary.LittleEndian.Uint32(in)
	if size > maxFrame {
		return nil, 0, errNotProtocol
	}
	used = 4 + int(size)
	if len(in) < used {
		return nil, 0, nil
	}
	m = new(message)
	if err := json.Unmarshal(in[4:used], m); err != nil {
		return nil, 0, errNotProtocol
	}
	if m.FDs < 0 || m.FDs > maxFiles {
		return nil, 0, errNotProtocol
	}
	return m, used, nil
}

// close is called by the one who receives.
func (w *wire) close() {
	w.conn.Close()
	closeAll(w.files)
	w.files = nil
}
