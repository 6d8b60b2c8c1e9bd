package keeper

import (
	"context"
	"encoding/binary"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"stoke.dev/stoke/fusefs"
)

// oneFile is a daemon that has only "m/w".
type oneFile struct{ local *os.File }

func (oneFile) Lookup(_ context.Context, path string) (fusefs.Attr, error) {
	if path != "m/w" {
		return fusefs.Attr{}, fs.ErrNotExist
	}
	return fusefs.Attr{Name: "w", Size: 9, ModTime: time.Unix(1, 0).UTC(), Version: "v", Whole: true, Epoch: 2}, nil
}

func (oneFile) List(context.Context, string) ([]fusefs.Attr, error) {
	return []fusefs.Attr{{Name: "m", Dir: true}}, nil
}
func (oneFile) Reopen(context.Context, fusefs.OpenRequest) (fusefs.File, error) {
	return nil, fusefs.ErrStale
}
func (f oneFile) Open(context.Context, fusefs.OpenRequest) (fusefs.File, error) { return f, nil }
func (oneFile) Await(context.Context, int64, int64) (fusefs.Hold, error)        { return fusefs.Copy{}, nil }
func (oneFile) Space() (total, free int64)                                      { return 100, 40 }
func (f oneFile) Local() *os.File                                               { return f.local }
func (f oneFile) Sums() (*os.File, int64, error)                                { return f.local, 4, nil }
func (oneFile) Size() int64                                                     { return 9 }
func (oneFile) Close()                                                          {}

func frame(text string) []byte {
	return append(binary.LittleEndian.AppendUint32(nil, uint32(len(text))), text...)
}

// A keeper of the first release may run for years. Its side of this must never change,
// and the daemon's only by new fields and versions.
const firstProtocol = `
< {"op":"hello","versions":[1,2]}
> {"op":"welcome","versions":[1],"mount":"/models"}
< {"op":"ready","ttl":1000000000}
> {"op":"mounted"}
> {"op":"lookup","id":1,"path":"m/w"}
< {"id":1,"attrs":[{"n":"w","s":9,"t":"1970-01-01T00:00:01Z","v":"v","w":true,"e":2}]}
> {"op":"lookup","id":2,"path":"nope"}
< {"id":2,"error":"file does not exist","kind":"not-exist"}
> {"op":"list","id":3}
< {"id":3,"attrs":[{"n":"m","d":true}]}
> {"op":"space","id":4}
< {"id":4,"size":100,"free":40}
> {"op":"open","id":5,"path":"m/w","version":"v"}
< {"id":5,"size":9,"block":4,"fds":2}
> {"op":"await","id":6,"of":5,"off":1,"n":8}
< {"id":6}
> {"op":"intact","id":7,"of":6}
< {"id":7}
> {"op":"end","of":6}
> {"op":"end","of":5}
> {"op":"open","id":8,"path":"m/w","version":"v","sealed":true,"warm":true}
< {"id":8,"size":9,"fds":1}
> {"op":"open","id":9,"path":"m/w","version":"old","again":true}
< {"id":9,"error":"the file has changed since it was looked up","kind":"stale"}`

func TestADaemonServesTheFirstKeeper(t *testing.T) {
	socket := t.TempDir() + "/k"
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	linked := make(chan *Link, 1)
	go func() {
		link, err := Dial(t.Context(), socket, 3*time.Second, slog.New(slog.DiscardHandler))
		if err == nil {
			link.Serve(Daemon{
				Settings: func() fusefs.Settings { return fusefs.Settings{FolderTTL: time.Second} }, Plain: oneFile{os.Stdin},
				Shared: (*oneFile)(nil), Memory: os.Stdin, // That would panic if it were used.
			})
		}
		linked <- link
	}()
	conn, _ := listener.Accept()
	_ = conn.SetDeadline(time.Now().Add(time.Minute))
	for line := range strings.SplitSeq(firstProtocol[1:], "\n") {
		want := frame(line[2:])
		got := make([]byte, len(want))
		if line[0] == '>' {
			_, _ = conn.Write(want)
		} else if _, err := io.ReadFull(conn, got); string(got) != string(want) {
			t.Fatalf("got %q, %v; want %s", got, err, line)
		}
	}
	conn.Close()
	(<-linked).Close()
}

func TestAnUnknownVersionIsRefused(t *testing.T) {
	err := New(time.Second, nil).admit(nil, &message{Op: opHello, Versions: []int{3}})
	if err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Errorf("got %v", err)
	}
}

func FuzzParse(f *testing.F) {
	for line := range strings.SplitSeq(firstProtocol[1:], "\n") {
		f.Add(frame(line[2:]))
	}
	f.Fuzz(func(t *testing.T, in []byte) {
		m, used, _ := parse(in)
		if m == nil {
			return
		}
		if used > len(in) || m.FDs < 0 || m.FDs > maxFiles {
			t.Errorf("got %+v from %d of %d bytes", m, used, len(in))
		}
	})
}
