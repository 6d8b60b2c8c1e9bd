package nodeapi

// A lease takes its connection over from the HTTP server, and lasts until that
// closes. So a client that is killed leaks nothing.

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/gpuload"
	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/engine/usage"
	"stoke.dev/stoke/internal/server/access"
	"stoke.dev/stoke/internal/util/httpjson"
)

const maxTableBytes = 32 << 20

// leasing adapts a function that takes a lease to a handler that holds it.
func (s *Server) leasing(take func(*http.Request, api.ResidentRequest) (*gpuload.Lease, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var req api.ResidentRequest
		var lease *gpuload.Lease
		err := httpjson.Decode(w, r, &req, maxTableBytes, true)
		if err == nil {
			lease, err = take(r, req)
		}
		if err != nil {
			httpjson.Reply(w, nil, err)
			return
		}
		defer lease.Release()
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			return
		}
		defer conn.Close()
		if sendArena(conn.(*net.UnixConn), lease) != nil {
			return
		}
		for lines := bufio.NewScanner(conn); lines.Scan(); {
			if !lease.Loading || lines.Text() != "commit" {
				return
			}
			if err := lease.Commit(); err != nil {
				_ = json.NewEncoder(conn).Encode(api.Error{Message: err.Error()}) // The connection ends either way.
				return
			}
			lease.Loading = false
			fmt.Fprintln(conn, "{}")
		}
	}
}

// sendArena writes an HTTP answer, with the descriptor on its first byte.
func sendArena(conn *net.UnixConn, lease *gpuload.Lease) error {
	arena := api.Arena{Resident: wireResident(lease.Resident), MapBytes: lease.MapBytes, Tensors: make([]api.Tensor, len(lease.Tensors))}
	for i, t := range lease.Tensors {
		arena.Tensors[i] = api.Tensor(t)
	}
	body, _ := json.Marshal(arena) // Strings, numbers and times always encode.
	var rights []byte
	if lease.File != nil {
		rights = unix.UnixRights(int(lease.File.Fd()))
	}
	if _, _, err := conn.WriteMsgUnix([]byte("H"), rights, nil); err != nil {
		return err
	}
	_, err := fmt.Fprintf(conn, "TTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
	return err
}

func (s *Server) attach(r *http.Request, req api.ResidentRequest) (*gpuload.Lease, error) {
	lease, err := s.leaseOf(r.Context(), req)
	if err == nil && lease.Warm { // Otherwise the store has counted it, when its files were opened.
		if s.Ledger.Add(time.Now(), lease.Tenant, usage.Record{Starts: 1}); lease.Device == gpuload.Host {
			s.hostAttaches.Add(1)
		} else {
			s.gpuAttaches.Add(1)
		}
	}
	return lease, err
}

func (s *Server) publish(r *http.Request, req api.ResidentRequest) (*gpuload.Lease, error) {
	request, err := s.request(r.Context(), tenant.Reader, req)
	if err != nil {
		return nil, err
	} else if !access.Caller(r.Context()).In(tenant.Operator, request.Tenant) {
		return nil, httpjson.Errorf(http.StatusForbidden, "only an operator of %s may publish for it", request.Tenant)
	}
	tensors := make([]gpuload.Tensor, len(req.Tensors))
	for i, t := range req.Tensors {
		tensors[i] = gpuload.Tensor(t)
	}
	lease, err := s.Memory.Publish(request, tensors)
	return lease, translate(err)
}

func (s *Server) declare(r *http.Request, req api.ResidentRequest) (*gpuload.Lease, error) {
	request, err := s.request(r.Context(), tenant.Reader, req)
	if err != nil {
		return nil, err
	}
	if !access.Caller(r.Context()).Everywhere(tenant.Operator) { // Its word counts against everyone's budget.
		req.Bytes = min(req.Bytes, 2*request.Checkpoint.Bytes+1<<20)
	}
	lease, err := s.Memory.Declare(request, req.Bytes)
	return lease, translate(err)
}

// declareProcess is declare for as long as some process lives. A pidfd follows that
// process, and not whichever gets its number next.
func (s *Server) declareProcess(r *http.Request, req api.ResidentRequest) (api.Resident, error) {
	fd, err := unix.PidfdOpen(req.PID, 0)
	if err != nil {
		return api.Resident{}, httpjson.Errorf(http.StatusNotFound, "the daemon sees no process %d; give its pid in the daemon's namespace", req.PID)
	}
	process := os.NewFile(uintptr(fd), "process")
	lease, err := s.declare(r, req)
	if err != nil {
		process.Close()
		return api.Resident{}, err
	}
	go func() {
		defer process.Close()
		defer lease.Release()
		for ended := 0; ended <= 0; time.Sleep(100 * time.Millisecond) {
			ended, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0) // -1 after a signal.
		}
	}()
	return wireResident(lease.Resident), nil
}
