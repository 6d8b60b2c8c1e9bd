package e2e

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"path"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"stoke.dev/stoke/internal/sim/hubstub"
	"stoke.dev/stoke/internal/sim/s3stub"
	"stoke.dev/stoke/internal/sim/synth"
)

func sha256OfContent(c synth.Content) []byte {
	hash := sha256.New()
	_, _ = io.Copy(hash, c.Reader()) // Neither side can fail.
	return hash.Sum(nil)
}

// statingSHA256 has an S3 server state these files' checksums, in whatever folder, and then calls fault.
func statingSHA256(files synth.Model, fault s3stub.Fault) s3stub.Fault {
	sums := map[string]string{}
	for name, content := range files {
		sums[name] = base64.StdEncoding.EncodeToString(sha256OfContent(content))
	}
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
		sum := sums[path.Base(r.URL.Path)]
		if r.Method == http.MethodHead && sum != "" {
			w.Header().Set("X-Amz-Checksum-Sha256", sum)
		}
		return fault != nil && fault(w, r, next)
	}
}

func asksForFirstByte(r *http.Request) bool {
	return strings.HasPrefix(r.Header.Get("Range"), "bytes=0-")
}

// damagingFirstByte damages a file's first byte for as long as damaged says so.
func damagingFirstByte(damaged func() bool) s3stub.Fault {
	return func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
		return asksForFirstByte(r) && damaged() && flipping(w, r, next)
	}
}

func everyTime() bool { return true }

// hubOverChecksums starts a daemon whose source has org/m/w and its SHA-256, and gives the file's URL.
func hubOverChecksums(t *testing.T, source string, file synth.Content, fault s3stub.Fault, flags ...string) (n *node, url string) {
	files := synth.Model{"w": file}
	flags = append(flags, "--no-mount")
	if source == "hf" {
		hub := hubstub.Start(t)
		hub.Commit("org/m", "main", files)
		hub.Set(hubstub.Settings{Hub: fault, Files: fault})
		n = hubNode(t, hub, flags...)
	} else {
		origin := newOrigin(t)
		origin.PutModel("org/m", files)
		origin.SetFault(statingSHA256(files, fault))
		n = newNode(t, origin.URL, flags...)
	}
	url = n.listen() + "/org/m/resolve/main/w"
	return n.start(), url
}

// getRange gives as much of a range as arrived. An empty spec is the whole file.
func getRange(t *testing.T, url, spec string) []byte {
	t.Helper()
	status, _, body := ask(t, "GET "+url, "Range", spec)
	if status >= 300 {
		return nil
	}
	return body
}

func mustGetWhole(t *testing.T, url string, want synth.Content) {
	t.Helper()
	body := getRange(t, url, "")
	if int64(len(body)) != want.Size || !want.Matches(body, 0) {
		t.Errorf("got %d bytes of %d, or wrong ones", len(body), want.Size)
	}
}

func TestAFileThatFailsItsChecksumIsNeverDeliveredWhole(t *testing.T) {
	t.Parallel()
	const large, end = 66 * MiB, 256 << 10 // A read of the end of a smaller Hub file is checked by the store itself.
	allButEnd, onlyEnd := fmt.Sprint("bytes=0-", large-end-1), fmt.Sprint("bytes=-", end)
	var quarters []string
	for i := range 4 {
		quarters = append(quarters, fmt.Sprintf("bytes=%d-%d", i*large/4, (i+1)*large/4-1))
	}
	for name, c := range map[string]struct {
		size     int64
		ranges   []string
		together bool
		flags    []string
	}{
		"a small file":           {size: 1000, ranges: []string{""}},
		"a small file in ranges": {size: 1000, ranges: []string{"bytes=0-499", "bytes=500-"}},
		"the end by range":       {size: large, ranges: []string{allButEnd, onlyEnd}},
		"the end first":          {size: large, ranges: []string{onlyEnd, allButEnd}},
		"parallel ranges":        {size: large, ranges: quarters, together: true},
		"a sliding window":       {size: large, ranges: []string{""}, flags: []string{"--cache-size", "48MiB"}},
		"no prefetch":            {size: large, ranges: []string{onlyEnd, allButEnd}, flags: []string{"--prefetch=off"}},
	} {
		for _, source := range []string{"s3", "hf"} {
			t.Run(name+" from "+source, func(t *testing.T) {
				n, url := hubOverChecksums(t, source, synth.Noise(c.size, 1), damagingFirstByte(everyTime), c.flags...)
				var got atomic.Int64
				var asking sync.WaitGroup
				for _, spec := range c.ranges {
					asking.Go(func() { got.Add(int64(len(getRange(t, url, spec)))) })
					if !c.together {
						asking.Wait()
					}
				}
				asking.Wait()
				if got.Load() == c.size {
					t.Fatal("the whole of a wrong file was sent")
				}
				eventually(t, "the failure is logged", func() bool { return n.logged("does not match its source's checksum") > 0 })
			})
		}
	}
}

func TestADownloadWithWrongBytesCannotBeResumedOntoRightOnes(t *testing.T) {
	t.Parallel()
	file := synth.Noise(12*MiB, 1)
	var mended atomic.Bool
	_, url := hubOverChecksums(t, "s3", file, damagingFirstByte(func() bool { return !mended.Load() }))
	start := getRange(t, url, "bytes=0-999")
	if len(start) != 1000 || file.Matches(start, 0) {
		t.Fatalf("got %d bytes; want 1000 damaged ones", len(start))
	}
	mended.Store(true)
	cut := getRange(t, url, "")
	if int64(len(cut)) == file.Size {
		t.Fatal("the whole of a wrong file was sent")
	}
	mustGetWhole(t, url, file)
	status, header, _ := ask(t, "GET "+url, "Range", fmt.Sprintf("bytes=%d-", len(cut)))
	if status != http.StatusConflict || !strings.Contains(header.Get("X-Error-Message"), "from its start") {
		t.Errorf("the resume gave %d %s", status, header.Get("X-Error-Message"))
	}
}

func TestASmallFileDamagedOnceIsFetchedAgainBeforeItIsSent(t *testing.T) {
	t.Parallel()
	file := synth.Noise(1000, 1)
	var fetches atomic.Int64
	_, url := hubOverChecksums(t, "s3", file, damagingFirstByte(func() bool { return fetches.Add(1) == 1 }))
	mustGetWhole(t, url, file)
	if end := getRange(t, url, "bytes=900-"); len(end) != 100 || !file.Matches(end, 900) {
		t.Errorf("the end is %d bytes, or wrong ones", len(end))
	}
}

// The client gives up on a body that is silent for 10 s, so the end of a file comes a byte a second until the check is over.
func TestASlowCheckKeepsTheClientWaitingAndStillDecides(t *testing.T) {
	t.Parallel()
	for _, damaged := range []bool{false, true} {
		t.Run(fmt.Sprint("damaged=", damaged), func(t *testing.T) {
			t.Parallel()
			const end, early = 1000, 9
			file, proceed := synth.Noise(24*MiB, 1), make(chan struct{})
			_, url := hubOverChecksums(t, "s3", file, func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
				if !asksForFirstByte(r) {
					return false
				}
				select {
				case <-proceed:
				case <-r.Context().Done():
				}
				return damaged && flipping(w, r, next)
			})
			req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
			check(t, err)
			req.Header.Set("Range", fmt.Sprint("bytes=-", end))
			resp, err := http.DefaultClient.Do(req)
			check(t, err)
			defer resp.Body.Close()
			body := make([]byte, end)
			_, err = io.ReadFull(resp.Body, body[:early])
			check(t, err)
			close(proceed)
			_, err = io.ReadFull(resp.Body, body[early:])
			if damaged && err == nil {
				t.Error("the end of a wrong file was sent")
			}
			if !damaged && !file.Matches(body, file.Size-end) {
				t.Errorf("the end is wrong: %v", err)
			}
		})
	}
}

func TestAHeaderIsSentWithoutWaitingForTheCheck(t *testing.T) {
	t.Parallel()
	file := synth.Noise(24*MiB, 1)
	_, url := hubOverChecksums(t, "s3", file, func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
		return r.Header.Get("Range") != "" && !asksForFirstByte(r) && hangAll(w, r, next)
	})
	if header := getRange(t, url, "bytes=0-99999"); len(header) != 100_000 || !file.Matches(header, 0) {
		t.Errorf("got %d bytes, or wrong ones", len(header))
	}
}

func TestASoundFileLargerThanTheCacheIsDeliveredAndResumed(t *testing.T) {
	t.Parallel()
	file := synth.Noise(66*MiB, 1)
	_, url := hubOverChecksums(t, "s3", file, nil, "--cache-size", "48MiB")
	mustGetWhole(t, url, file)
	if end := getRange(t, url, fmt.Sprintf("bytes=%d-", 60*MiB)); len(end) != 6*MiB || !file.Matches(end, 60*MiB) {
		t.Errorf("the resume gave %d bytes, or wrong ones", len(end))
	}
}

func TestADownloadWhenTheChecksumCannotBeHad(t *testing.T) {
	t.Parallel()
	for _, size := range []int64{1000, 8 * MiB} {
		for answer, want := range map[int]int{http.StatusInternalServerError: http.StatusBadGateway, http.StatusForbidden: http.StatusOK} {
			t.Run(fmt.Sprint(size, " bytes and ", answer), func(t *testing.T) {
				_, url := hubOverChecksums(t, "s3", synth.Noise(size, 1), func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
					refused := r.Method == http.MethodHead && strings.HasSuffix(r.URL.Path, "/w")
					if refused {
						w.WriteHeader(answer)
					}
					return refused
				})
				for range 2 {
					if status, _, _ := ask(t, "GET "+url); status != want {
						t.Errorf("got %d; want %d", status, want)
					}
				}
			})
		}
	}
}

func TestAFailureInOneRepoStopsAResumeInAnotherThatSharesTheFile(t *testing.T) {
	t.Parallel()
	hub, files := hubstub.Start(t), synth.Model{"w": synth.Noise(12*MiB, 1)}
	hub.Commit("org/m", "main", files)
	hub.Commit("org/copy", "main", files)
	hub.Set(hubstub.Settings{Files: damagingFirstByte(everyTime)})
	n := hubNode(t, hub, "--no-mount")
	url := n.listen() + "/org/m/resolve/main/w"
	n.start()
	start := getRange(t, url, "bytes=0-999")
	if len(start) != 1000 || files["w"].Matches(start, 0) {
		t.Fatalf("got %d bytes; want 1000 damaged ones", len(start))
	}
	hub.Set(hubstub.Settings{})
	n.run("pull", "org/copy")
	if status, _, _ := ask(t, "GET "+url, "Range", "bytes=1000-"); status != http.StatusConflict {
		t.Errorf("the resume gave %d", status)
	}
}

func mustGetEnd(t *testing.T, url string, want synth.Content) {
	t.Helper()
	status, header, end := ask(t, "GET "+url, "Range", "bytes=-8")
	if len(end) != 8 || !want.Matches(end, want.Size-8) {
		t.Errorf("the end gave %d and %d bytes: %s", status, len(end), header.Get("X-Error-Message"))
	}
}

func TestAFailureThatNoClientSawRefusesNoRange(t *testing.T) {
	t.Parallel()
	for _, source := range []string{"s3", "hf"} {
		t.Run(source, func(t *testing.T) {
			file := synth.Noise(12*MiB, 1)
			var fetches atomic.Int64
			n, url := hubOverChecksums(t, source, file, damagingFirstByte(func() bool { return fetches.Add(1) == 1 }))
			n.run("pull", "--pin", "org/m")
			if n.logged("does not match its source's checksum") == 0 {
				t.Fatal("no copy failed")
			}
			getRange(t, url, "bytes=0-999")
			mustGetEnd(t, url, file)
		})
	}
}

func TestARangeThatFindsTheFailureItselfGetsTheNextCopy(t *testing.T) {
	t.Parallel()
	file := synth.Noise(12*MiB, 1)
	var fetches atomic.Int64
	n, url := hubOverChecksums(t, "s3", file, damagingFirstByte(func() bool { return fetches.Add(1) == 1 }))
	if end := getRange(t, url, "bytes=-1"); len(end) != 1 { // A single byte cannot be sent ahead of the check.
		t.Error("the last byte was refused")
	}
	if n.logged("does not match its source's checksum") == 0 {
		t.Fatal("no copy failed")
	}
	mustGetEnd(t, url, file)
}

func TestACachedFileIsDownloadedUncheckedWhileItsSourceIsSilent(t *testing.T) {
	t.Parallel()
	for _, size := range []int64{1000, 8 * MiB} {
		t.Run(fmt.Sprint(size, " bytes"), func(t *testing.T) {
			t.Parallel()
			origin, file := newOrigin(t), synth.Noise(size, 1)
			origin.Put("org/m/w", file)
			origin.SetFault(func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
				return r.Method == http.MethodHead && hangAll(w, r, next)
			})
			n := newNode(t, origin.URL, "--read-timeout", "1h") // So only a shorter limit passes.
			url := n.listen() + "/org/m/resolve/main/w"
			n.start().mustRead("org/m/w", file)
			origin.SetFault(hangAll)
			mustGetWhole(t, url, file)
			mustGetEnd(t, url, file)
			if n.logged("a download is not checked") == 0 {
				t.Error("there is no warning")
			}
		})
	}
}

func TestTheEndOfAFileLargerThanTheCacheDoesNotFetchItsStart(t *testing.T) {
	t.Parallel()
	for _, prefetch := range []string{"--prefetch=auto", "--prefetch=off"} {
		t.Run(prefetch, func(t *testing.T) {
			file := synth.Noise(66*MiB, 1)
			n, url := hubOverChecksums(t, "s3", file, nil, "--cache-size", "48MiB", prefetch)
			mustGetEnd(t, url, file)
			mustGetEnd(t, url, file)
			if got := n.status().Origin.Bytes; got > file.Size/2 {
				t.Errorf("it fetched %d MiB", got/MiB)
			}
		})
	}
}

func TestTheCheckForARangeIsRemembered(t *testing.T) {
	t.Parallel()
	file := synth.Noise(12*MiB, 1)
	var asked atomic.Int64
	_, url := hubOverChecksums(t, "s3", file, func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		if r.Method == http.MethodHead {
			asked.Add(1)
		}
		return false
	})
	mustGetEnd(t, url, file)
	asked.Store(0)
	mustGetEnd(t, url, file)
	if asked.Load() > 0 {
		t.Error("the file was checked again")
	}
}

// A daemon that has this one as its source waits out every delay that a 429 states.
func TestASourcesRefusalKeepsItsKindAndItsDelay(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		status int
		delay  string
	}{{503, "60"}, {503, ""}, {429, "60"}, {429, ""}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			t.Parallel()
			_, url := hubOverChecksums(t, "hf", text("w"), refusingFor(c.status, c.delay), "--read-timeout", "2s")
			status, header, _ := ask(t, "GET "+url)
			delay := header.Get("Retry-After")
			if status != c.status || (delay == "") != (c.delay == "") {
				t.Errorf("got %d, and a delay of %q", status, delay)
			}
		})
	}
}
