package s3stub

import (
	"cmp"
	"encoding/base64"
	"encoding/xml"
	"net/http"
	"net/url"
	"slices"
	"sort"
	"strconv"
	"strings"
)

type listResult struct {
	XMLName               xml.Name `xml:"http://s3.amazonaws.com/doc/2006-03-01/ ListBucketResult"`
	Name, Prefix          string
	Delimiter             string `xml:",omitempty"`
	EncodingType          string `xml:",omitempty"`
	KeyCount, MaxKeys     int
	IsTruncated           bool
	NextContinuationToken string `xml:",omitempty"`
	NextMarker            string `xml:",omitempty"`
	Contents              []listedObject
	CommonPrefixes        []struct{ Prefix string }
}

type listedObject struct {
	Key, LastModified, ETag string
	Size                    int64
	StorageClass            string
}

// list answers ListObjects in both of its versions.
func (s *Server) list(w http.ResponseWriter, query url.Values) {
	prefix, delimiter := query.Get("prefix"), query.Get("delimiter")
	token, _ := base64.StdEncoding.DecodeString(query.Get("continuation-token"))
	after := cmp.Or(string(token), query.Get("start-after"), query.Get("marker"))

	s.mu.Lock()
	out := listResult{Name: Bucket, MaxKeys: cmp.Or(s.quirks.PageSize, 1000)}
	if asked, err := strconv.Atoi(query.Get("max-keys")); err == nil && asked > 0 {
		out.MaxKeys = min(out.MaxKeys, asked)
	}
	encode := func(key string) string { return key }
	if query.Get("encoding-type") == "url" && !s.quirks.IgnoreEncoding {
		out.EncodingType = "url"
		encode = func(key string) string { return strings.ReplaceAll(url.QueryEscape(key), "%2F", "/") }
	}
	class := "STANDARD"
	if s.quirks.Archived {
		class = "GLACIER"
	}
	var names []string
	if s.quirks.Unsorted {
		names = childrenLocked(s.sortedKeys(), prefix, delimiter, "", len(s.objects))
		slices.Reverse(names)
		names = names[slices.Index(names, after)+1:]
	} else {
		names = childrenLocked(s.sortedKeys(), prefix, delimiter, after, out.MaxKeys+1)
	}
	out.IsTruncated = len(names) > out.MaxKeys
	if out.IsTruncated {
		names = names[:out.MaxKeys]
		last := names[len(names)-1]
		out.NextContinuationToken, out.NextMarker = base64.StdEncoding.EncodeToString([]byte(last)), encode(last)
	}
	for _, name := range names {
		if delimiter != "" && strings.Contains(name[len(prefix):], delimiter) {
			out.CommonPrefixes = append(out.CommonPrefixes, struct{ Prefix string }{encode(name)})
			continue
		}
		o := s.objects[name]
		out.Contents = append(out.Contents, listedObject{encode(name), o.modified.Format("2006-01-02T15:04:05.000Z"), o.etag, o.Size, class})
	}
	s.mu.Unlock()

	out.Prefix, out.Delimiter, out.KeyCount = encode(prefix), encode(delimiter), len(names)
	w.Header().Set("Content-Type", "application/xml")
	_ = xml.NewEncoder(w).Encode(out) // The caller has gone.
}

// childrenLocked gives up to limit keys and common prefixes that sort after a name.
func childrenLocked(keys []string, prefix, delimiter, after string, limit int) (names []string) {
	for i := sort.SearchStrings(keys, max(prefix, after)); i < len(keys) && len(names) < limit && strings.HasPrefix(keys[i], prefix); {
		name := keys[i]
		if at := strings.Index(name[len(prefix):], delimiter); delimiter != "" && at >= 0 {
			name = name[:len(prefix)+at+len(delimiter)]
			i += sort.Search(len(keys)-i, func(n int) bool { return !strings.HasPrefix(keys[i+n], name) })
		} else {
			i++
		}
		if name > after {
			names = append(names, name)
		}
	}
	return names
}
