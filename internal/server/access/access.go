// Package access finds out who sent a request to a daemon, and keeps each caller
// within its limits.
package access

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"stoke.dev/stoke/internal/engine/tenant"
	"stoke.dev/stoke/internal/util/httpjson"
)

// A Guard is safe for concurrent use.
type Guard struct {
	ClusterToken string // That of an operator of the whole node. May be empty.
	ReaderToken  string // That of a reader of the whole node. May be empty.

	tenants atomic.Pointer[tenant.Table]
	// strict is set once there have been tenants. The socket is then open to all, and
	// their connections may outlast them.
	strict atomic.Bool
	limits limits
	pools  pools
}

// SetTenants replaces the tenants. Call it before the first request.
func (g *Guard) SetTenants(t *tenant.Table) {
	g.strict.Store(g.strict.Load() || len(t.Tenants) > 0)
	g.tenants.Store(t)
}

// Tenants gives the tenants now.
func (g *Guard) Tenants() *tenant.Table { return g.tenants.Load() }

// open reports whether the node has no secrets at all.
func (g *Guard) open() bool { return g.ClusterToken == "" && g.ReaderToken == "" && !g.strict.Load() }

func bearer(r *http.Request) string {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if strings.EqualFold(scheme, "Bearer") {
		return strings.TrimSpace(token)
	}
	return ""
}

func same(given, secret string) bool {
	a, b := sha256.Sum256([]byte(given)), sha256.Sum256([]byte(secret))
	return secret != "" && subtle.ConstantTimeCompare(a[:], b[:]) == 1
}

// FromCluster reports whether a request has the cluster's token.
func (g *Guard) FromCluster(r *http.Request) bool { return same(bearer(r), g.ClusterToken) }

var (
	reader   = tenant.Caller{{Role: tenant.Reader}}
	operator = tenant.Caller{{Role: tenant.Operator}}
)

var (
	errNoToken = httpjson.Errorf(http.StatusUnauthorized,
		"the token is missing or wrong; pass the cluster's or your tenant's, with --token-file")
	errNoClusterToken = httpjson.Errorf(http.StatusUnauthorized,
		"the cluster's token is missing or wrong; pass the same --token-file as the server has")
)

// identify also gives the name that the caller's limits are kept under.
func (g *Guard) identify(r *http.Request) (caller tenant.Caller, name string, err error) {
	token := bearer(r)
	switch {
	case g.FromCluster(r):
		caller = operator
	case same(token, g.ReaderToken):
		caller = reader
	case token != "":
		caller = g.Tenants().Token(token)
	}
	if caller != nil {
		return caller, "token " + token, nil
	}
	uid, local := peerUser(httpjson.Conn(r))
	name = fmt.Sprint("user ", uid)
	if !local {
		name, _, _ = net.SplitHostPort(r.RemoteAddr)
	}
	needsToken := !g.open() && (token != "" || !local)
	runsTheNode := uid == 0 || int(uid) == os.Geteuid()
	switch {
	case needsToken:
		return nil, name, errNoToken
	case !local:
		return reader, name, nil
	case runsTheNode || !g.strict.Load():
		return operator, name, nil
	}
	caller = g.Tenants().User(uid)
	if caller == nil {
		err = httpjson.Errorf(http.StatusForbidden,
			"user %d is in no tenant; have it added to one's readers or operators, or pass --token-file", uid)
	}
	return caller, name, err
}

// peerOf asks the kernel who is at the other end of a Unix socket. It gives nil for any other caller.
func peerOf(conn net.Conn) (cred *unix.Ucred) {
	local, isUnix := conn.(*net.UnixConn)
	if !isUnix {
		return nil
	}
	raw, err := local.SyscallConn()
	if err != nil {
		return nil
	}
	_ = raw.Control(func(fd uintptr) { // If it fails, the caller is a stranger.
		if found, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			cred = found
		}
	})
	return cred
}

func peerUser(conn net.Conn) (uid uint32, ok bool) {
	if cred := peerOf(conn); cred != nil {
		return cred.Uid, true
	}
	return 0, false
}

// Process gives who sent the request that has been admitted with this context, over a Unix socket.
// The pid is 0 if it is outside the daemon's namespace.
func Process(ctx context.Context) (uid uint32, pid int) {
	if a := admissionOf(ctx); a != nil {
		if cred := peerOf(a.conn); cred != nil {
			return cred.Uid, int(cred.Pid)
		}
	}
	return 0, 0
}

// Local gives the user who sent a request over a Unix socket, and the token that it was admitted by, if any.
func (g *Guard) Local(r *http.Request) (uid uint32, token string, ok bool) {
	uid, ok = peerUser(httpjson.Conn(r))
	if !g.open() {
		token = bearer(r)
	}
	return uid, token, ok
}

// An admission is a request that Admit has let in.
type admission struct {
	caller   tenant.Caller
	conn     net.Conn
	pools    *pools
	shares   *shares
	reserved []reservation
}

type admissionKey struct{}

func admissionOf(ctx context.Context) *admission {
	a, _ := ctx.Value(admissionKey{}).(*admission)
	return a
}

// Caller gives who sent the request that has been admitted with this context.
func Caller(ctx context.Context) tenant.Caller {
	if a := admissionOf(ctx); a != nil {
		return a.caller
	}
	return nil
}

// Admit calls next with a request whose caller has the role somewhere, and is within
// its limits. Otherwise it gives the refusal.
func (g *Guard) Admit(role tenant.Role, w http.ResponseWriter, r *http.Request, next http.Handler) error {
	caller, name, unknown := g.identify(r)
	own, done, err := g.limits.enter(name, maxUnderWay, caller.Everywhere(tenant.Operator))
	if err != nil {
		w.Header().Set("Retry-After", "1")
		return err
	}
	defer done()
	if unknown != nil {
		w.Header().Set("WWW-Authenticate", "Bearer")
		return unknown
	}
	if !caller.Has(role) {
		return httpjson.Errorf(http.StatusForbidden, "that needs the operator role, and this caller is a reader; use an operator's user or token")
	}
	return g.serve(caller, own, w, r, next)
}

func (g *Guard) serve(caller tenant.Caller, own *shares, w http.ResponseWriter, r *http.Request, next http.Handler) error {
	httpjson.Protect(r)
	a := &admission{caller: caller, conn: httpjson.Conn(r), pools: g.pools.ready(), shares: own}
	defer a.release()
	if err := a.reserveHead(r); err != nil {
		return err
	}
	next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), admissionKey{}, a)))
	return nil
}

// Require is Admit as a handler.
func (g *Guard) Require(role tenant.Role, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := g.Admit(role, w, r, next); err != nil {
			httpjson.Reply(w, nil, err)
		}
	})
}

// ForVolume admits whoever has reached a volume's socket, with no role, and within that volume's limits.
func (g *Guard) ForVolume(volume string, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		own, done, err := g.limits.enter("volume "+volume, maxOfAVolume, false)
		if err != nil {
			w.Header().Set("Retry-After", "1")
		} else {
			defer done()
			err = g.serve(nil, own, w, r, next)
		}
		if err != nil {
			httpjson.Reply(w, nil, err)
		}
	})
}

// RequireCluster lets only other nodes through. They have limits of their own.
func (g *Guard) RequireCluster(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if g.open() || g.FromCluster(r) {
			next.ServeHTTP(w, r)
		} else {
			httpjson.Reply(w, nil, errNoClusterToken)
		}
	})
}
