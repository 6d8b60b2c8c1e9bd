package origintest

// Faults for the stand-in for S3 that make it speak as another store, behind the same limits. They
// keep no old version and check no key.

import (
	"cmp"
	"encoding/json"
	"encoding/xml"
	"fmt"
	"hash/crc32"
	"html"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"time"
)

type s3Page struct {
	NextContinuationToken string
	CommonPrefixes        []struct{ Prefix string }
	Contents              []struct {
		Key, ETag    string
		LastModified time.Time
		Size         int64
	}
}

// listS3 reports false if there is no such bucket.
func listS3(s3 http.Handler, r *http.Request, bucket, token string) (page s3Page, ok bool) {
	query := url.Values{"prefix": {r.FormValue("prefix")}, "delimiter": {r.FormValue("delimiter")}, "continuation-token": {token}}
	reply := httptest.NewRecorder()
	s3.ServeHTTP(reply, httptest.NewRequestWithContext(r.Context(), http.MethodGet, "/"+bucket+"?"+query.Encode(), nil))
	err := xml.Unmarshal(reply.Body.Bytes(), &page)
	return page, err == nil && reply.Code == http.StatusOK
}

// A rewriter changes a reply's status and headers.
type rewriter struct {
	http.ResponseWriter
	rewrite func(status int) int
}

func (w rewriter) WriteHeader(status int) { w.ResponseWriter.WriteHeader(w.rewrite(status)) }

// AsGCS gives a fault that speaks Cloud Storage's JSON API.
func AsGCS() func(http.ResponseWriter, *http.Request, http.Handler) bool {
	var etags sync.Map // By the generations that have been listed.
	return func(w http.ResponseWriter, r *http.Request, s3 http.Handler) bool {
		bucket, key, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/storage/v1/b/"), "/o")
		generation := r.FormValue("generation")
		switch {
		case key == "":
			listGCS(w, r, s3, bucket, &etags)
		case r.FormValue("alt") != "media":
			fmt.Fprintf(w, `{"generation": %q}`, generation)
		default:
			etag, _ := etags.Load(generation)
			r.URL.Path = "/" + bucket + key
			r.Header.Set("If-Match", fmt.Sprint(etag))
			w.Header().Set("X-Goog-Generation", generation)
			s3.ServeHTTP(rewriter{w, func(status int) int {
				if status == http.StatusPreconditionFailed {
					return http.StatusNotFound
				}
				return status
			}}, r)
		}
		return true
	}
}

func listGCS(w http.ResponseWriter, r *http.Request, s3 http.Handler, bucket string, etags *sync.Map) {
	page, ok := listS3(s3, r, bucket, r.FormValue("pageToken"))
	if !ok {
		w.WriteHeader(http.StatusNotFound)
		return
	}
	var prefixes []string
	for _, p := range page.CommonPrefixes {
		prefixes = append(prefixes, p.Prefix)
	}
	var items []map[string]any
	for _, o := range page.Contents {
		generation := fmt.Sprint(crc32.ChecksumIEEE([]byte(o.ETag)))
		etags.Store(generation, o.ETag)
		items = append(items, map[string]any{"name": o.Key, "size": fmt.Sprint(o.Size), "generation": generation, "timeCreated": o.LastModified})
	}
	out := map[string]any{"kind": "storage#objects", "nextPageToken": page.NextContinuationToken, "prefixes": prefixes, "items": items}
	_ = json.NewEncoder(w).Encode(out) // The caller has gone.
}

// AsAzure is a fault that speaks Blob Storage's API. A bucket is a container.
func AsAzure(w http.ResponseWriter, r *http.Request, s3 http.Handler) bool {
	if r.FormValue("comp") == "list" {
		listAzure(w, r, s3)
		return true
	}
	r.Header.Set("Range", cmp.Or(r.Header.Get("X-Ms-Range"), r.Header.Get("Range")))
	s3.ServeHTTP(rewriter{w, func(status int) int {
		if status == http.StatusNotFound {
			w.Header().Set("X-Ms-Error-Code", "BlobNotFound")
		}
		return status
	}}, r)
	return true
}

func listAzure(w http.ResponseWriter, r *http.Request, s3 http.Handler) {
	container := strings.Trim(r.URL.Path, "/")
	page, ok := listS3(s3, r, container, r.FormValue("marker"))
	if !ok {
		w.Header().Set("X-Ms-Error-Code", "ContainerNotFound")
		w.WriteHeader(http.StatusNotFound)
		return
	}
	fmt.Fprintf(w, `<EnumerationResults ContainerName=%q><Blobs>`, container)
	for _, p := range page.CommonPrefixes {
		fmt.Fprintf(w, `<BlobPrefix><Name>%s</Name></BlobPrefix>`, html.EscapeString(p.Prefix))
	}
	for _, o := range page.Contents {
		fmt.Fprintf(w, `<Blob><Name>%s</Name><Properties><Etag>%s</Etag><Content-Length>%d</Content-Length>`+
			`<Last-Modified>%s</Last-Modified></Properties></Blob>`,
			html.EscapeString(o.Key), strings.Trim(o.ETag, `"`), o.Size, o.LastModified.Format(http.TimeFormat))
	}
	fmt.Fprintf(w, `</Blobs><NextMarker>%s</NextMarker></EnumerationResults>`, page.NextContinuationToken)
}
