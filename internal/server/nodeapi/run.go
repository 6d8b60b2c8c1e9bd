package nodeapi

// The routes of `stoke run`. They are only on Unix sockets, where the kernel says who calls.

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/engine/service"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/util/httpjson"
)

// bundleLimit is how long a start cache may take to cross the socket.
const bundleLimit = 5 * time.Minute

// runRoutes are for the pod of a volume, or with "" for the daemon's own socket.
func (s *Server) runRoutes(volume string) map[string]http.Handler {
	as := func(serve func(http.ResponseWriter, *http.Request, service.Runner) error) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			user, token, isLocal := s.guard.Local(r)
			err := httpjson.Errorf(http.StatusForbidden, "the kernel does not say who calls; connect to the socket itself")
			if isLocal {
				err = serve(w, r, service.Runner{Caller: access.Caller(r.Context()), User: user, Token: token, Volume: volume})
			}
			if err != nil {
				httpjson.Reply(w, nil, Translate(err))
			}
		})
	}
	return map[string]http.Handler{
		"POST /v1/run":                 as(s.serveRun),
		"POST /v1/start-cache/restore": as(s.serveRestore),
		"POST /v1/start-cache/save":    as(s.serveSave),
	}
}

// serveRun answers, and then keeps the connection until it closes, or the client says that its engine is ready.
func (s *Server) serveRun(w http.ResponseWriter, r *http.Request, who service.Runner) error {
	req, err := readSmall[api.RunRequest](w, r)
	if err != nil {
		return err
	}
	run, err := s.service.BeginRun(r.Context(), who, req)
	if err != nil {
		return err
	}
	defer run.End()
	conn, ok := takeOver(w, r)
	if !ok {
		return nil
	}
	defer conn.Close()
	answer, _ := json.Marshal(run.Answer) // Strings always encode.
	fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", len(answer), answer)

	lines := bufio.NewScanner(httpjson.Conn(r))
	lines.Buffer(nil, maxLine)
	lines.Scan()
	switch lines.Text() {
	case "ready warm":
		run.Ready(true)
	case "ready cold":
		run.Ready(false)
	}
	return nil
}

// serveRestore ends the body early if the bundle turns out to be damaged.
func (s *Server) serveRestore(w http.ResponseWriter, r *http.Request, who service.Runner) error {
	req, err := readSmall[api.RunRequest](w, r)
	if err != nil {
		return err
	}
	found, err := s.service.RestoreStartCache(r.Context(), who, req)
	if err != nil {
		return err
	}
	defer found.Close()
	about, _ := json.Marshal(api.RestoredStartCache{Generation: found.Generation, Peer: found.Peer}) // It always encodes.
	w.Header().Set(api.StartCacheHeader, string(about))
	w.Header().Set("Content-Type", "application/x-tar")
	w.Header().Set("Content-Length", strconv.FormatInt(found.Bytes, 10))
	control := http.NewResponseController(w)
	_ = control.SetWriteDeadline(time.Now().Add(bundleLimit))
	_ = control.Flush()
	_ = found.Send(r.Context(), w) // The store logs damage. Any other failure is the caller's going.
	return nil
}

func (s *Server) serveSave(w http.ResponseWriter, r *http.Request, who service.Runner) error {
	query := r.URL.Query()
	req := api.SaveRequest{
		RunRequest: api.RunRequest{Model: query.Get("model"), Key: query.Get("key")},
		Program:    query.Get("program"), SHA256: query.Get("sha256"), Bytes: r.ContentLength,
	}
	req.Generation, _ = strconv.Atoi(query.Get("generation")) // The service refuses 0.
	_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(bundleLimit))
	saved, err := s.service.SaveStartCache(r.Context(), who, req, bufio.NewReaderSize(r.Body, 256<<10))
	if err != nil {
		refuseBody(w, r, Translate(err))
		return nil
	}
	_, _ = io.Copy(io.Discard, r.Body) // It is not read if the daemon had that very bundle.
	httpjson.Reply(w, saved, nil)
	return nil
}
