package launch

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"time"
)

// An Event is one line of the file that --events names.
type Event struct {
	Time  time.Time `json:"time"`
	Event string    `json:"event"`
	Text  string    `json:"text,omitempty"` // As on stderr.

	StartCache string `json:"start_cache,omitempty"` // Of Started.
	Peer       string `json:"peer,omitempty"`        // The same.
	Files      int    `json:"files,omitempty"`       // Restored, compiled or saved.
	Bytes      int64  `json:"bytes,omitempty"`       // In those.
}

// The events.
const (
	Started  = "started" // The command is.
	Ready    = "ready"
	Compiled = "compiled" // It says how much, which may be nothing.
	Saved    = "saved"
	NotSaved = "not-saved"
	Noticed  = "notice"
)

// How a start began.
const (
	Hit    = "hit"
	Miss   = "miss"
	Shared = "shared" // With a replica that is running.
	None   = "none"
)

// An eventLog is for one goroutine.
type eventLog struct{ file *os.File }

func openEvents(path string) *eventLog {
	if path == "" {
		return &eventLog{}
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		fmt.Fprintf(os.Stderr, "stoke: no events are written: %v; choose another --events\n", err)
	}
	return &eventLog{file}
}

// say tells the user, on one line.
func (log *eventLog) say(e Event) {
	e.Text = strings.Join(strings.Fields(e.Text), " ")
	fmt.Fprintln(os.Stderr, "stoke:", e.Text)
	log.record(e)
}

func (log *eventLog) record(e Event) {
	if log.file != nil {
		e.Time = time.Now()
		_ = json.NewEncoder(log.file).Encode(e) // The engine matters more than its record.
	}
}

func (log *eventLog) close() { log.file.Close() }
