package main

// Metrics, with their types and labels.

import (
	"net/http"
	"net/http/httptest"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"stoke.dev/stoke/api"
	"stoke.dev/stoke/internal/server/metrics"
)

func (s surface) addMetrics(t *testing.T, servers map[string]server) {
	_, scrape := servers["hints"].ask(t, http.MethodGet, "/metrics")
	s.addScrape("hints", string(scrape))
	_, scrape = servers["daemon-tcp"].ask(t, http.MethodGet, "/metrics")
	s.addScrape("daemon", string(scrape))

	// Some have a sample only where there is a mount or a GPU.
	var status api.Status
	fillEveryField(reflect.ValueOf(&status).Elem())
	answer := httptest.NewRecorder()
	handler := metrics.NewNode().Handler(func() api.Status { return status })
	handler.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	s.addScrape("daemon", answer.Body.String())
}

var (
	typeLine   = regexp.MustCompile(`^# TYPE (\S+) (\S+)`)
	labelName  = regexp.MustCompile(`[{,](\w+)="`)
	bucketEdge = regexp.MustCompile(`,?le="[^"]*"`)
)

// addScrape leaves out the metrics of the Go runtime and of the process, which are the library's.
func (s surface) addScrape(server, scrape string) {
	var name, kind string
	for line := range strings.Lines(scrape) {
		declared := typeLine.FindStringSubmatch(line)
		if declared != nil {
			name, kind = declared[1], declared[2]
		}
		if !strings.HasPrefix(line, "stoke_") {
			continue
		}
		var labels []string
		for _, match := range labelName.FindAllStringSubmatch(bucketEdge.ReplaceAllString(line, ""), -1) {
			labels = append(labels, match[1])
		}
		slices.Sort(labels)
		s.add("metric", server, name, kind, "{"+strings.Join(labels, ",")+"}")
	}
}

// fillEveryField leaves nothing within a value empty.
func fillEveryField(v reflect.Value) {
	if !v.CanSet() {
		return
	}
	switch v.Kind() {
	case reflect.Struct:
		for i := range v.NumField() {
			fillEveryField(v.Field(i))
		}
	case reflect.Pointer:
		v.Set(filled(v.Type().Elem()).Addr())
	case reflect.Slice:
		v.Set(reflect.Append(v, filled(v.Type().Elem())))
	case reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
		v.SetMapIndex(filled(v.Type().Key()), filled(v.Type().Elem()))
	case reflect.String:
		v.SetString("x")
	case reflect.Bool:
		v.SetBool(true)
	default:
		v.Set(reflect.ValueOf(1).Convert(v.Type()))
	}
}

func filled(typ reflect.Type) reflect.Value {
	v := reflect.New(typ).Elem()
	fillEveryField(v)
	return v
}
