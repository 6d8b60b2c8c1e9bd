package bench

import (
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"

	"stoke.dev/stoke/internal/util/config"
)

const (
	stokeName = "stoke"
	localName = "local"
)

// A Peer is a tool to compare with. It has one of the two shell commands, in
// which {endpoint}, {bucket}, {model}, {mount}, {cache} and {dir} are filled in.
type Peer struct {
	Name     string
	Mount    string // Shows the bucket at {mount}, and stays in the foreground.
	Download string // Copies the model's files into {dir}.
	Env      []string
}

// presets have the best settings that each tool's documentation gives for large
// files, read once.
var presets = []Peer{
	{Name: "rclone", Mount: "rclone mount :s3:{bucket} {mount} --config /dev/null --s3-provider Other --s3-env-auth --s3-endpoint {endpoint}" +
		" --cache-dir {cache} --read-only --vfs-cache-mode=full --no-modtime --vfs-fast-fingerprint --vfs-read-chunk-streams=16" +
		" --vfs-read-chunk-size=4M --vfs-read-ahead=256M --buffer-size=64M"},
	{Name: "s3fs", Mount: "s3fs {bucket} {mount} -f -o ro,url={endpoint},endpoint=us-east-1,use_path_request_style,use_cache={cache}" +
		",parallel_count=16,multipart_size=16,kernel_cache,max_background=1000"},
	{Name: "geesefs", Mount: "geesefs -f -o ro --endpoint {endpoint} --no-detect --list-type 2 --no-checksum --memory-limit 4000" +
		" --read-ahead-large 262144 --read-ahead-parallel 16384 {bucket} {mount}"},
	{Name: "mountpoint", Mount: "mount-s3 {bucket} {mount} --foreground --read-only --endpoint-url {endpoint} --force-path-style" +
		" --region us-east-1 --cache {cache} --metadata-ttl indefinite --maximum-throughput-gbps 100"},
	{Name: "s5cmd", Download: "s5cmd --endpoint-url {endpoint} cp --concurrency 8 --part-size 16 s3://{bucket}/{model}/'*' {dir}/"},
}

func (p Peer) command() string { return p.Mount + p.Download }

func (p Peer) missing() error {
	program, _, _ := strings.Cut(p.command(), " ")
	if _, err := exec.LookPath(program); err != nil {
		return fmt.Errorf("%s is not on PATH", program)
	}
	return nil
}

// Presets gives the named built-in peers. "all" is those whose program is on
// PATH, and "none" is none.
func Presets(names ...string) (peers []Peer, err error) {
	for _, name := range names {
		i := slices.IndexFunc(presets, func(p Peer) bool { return p.Name == name })
		switch {
		case name == "all":
			peers = append(peers, slices.DeleteFunc(slices.Clone(presets), func(p Peer) bool { return p.missing() != nil })...)
		case name == "none":
		case i < 0:
			return nil, fmt.Errorf("there is no preset %q; choose from rclone, s3fs, geesefs, mountpoint and s5cmd, or give the peer a mount "+
				"or download command", name)
		case presets[i].missing() != nil:
			return nil, fmt.Errorf("%w; install it, or leave %s out", presets[i].missing(), name)
		default:
			peers = append(peers, presets[i])
		}
	}
	return peers, nil
}

var placeholder = regexp.MustCompile(`\$?\{\w+\}`)

// ReadPeers reads a YAML file of peers. Each is a preset's name, or a map.
func ReadPeers(path string) (peers []Peer, err error) {
	root, err := config.ReadYAML(path)
	if err != nil {
		return nil, err
	}
	err = root.Each([]string{"peers"}, func(_ string, list config.Node) error {
		for _, item := range list.Items() {
			found, err := readPeer(item)
			if err != nil {
				return err
			}
			for _, p := range found {
				if p.Name == stokeName || p.Name == localName || slices.ContainsFunc(peers, func(other Peer) bool { return other.Name == p.Name }) {
					return item.Errorf("the name %q is taken; choose another", p.Name)
				}
				peers = append(peers, p)
			}
		}
		return nil
	})
	if err == nil && len(peers) == 0 {
		err = fmt.Errorf("%s names no peer; list them under `peers:`", path)
	}
	return peers, err
}

func readPeer(item config.Node) ([]Peer, error) {
	var p Peer
	var err error
	p.Name, err = item.Text()
	if err != nil {
		fields := map[string]*string{"name": &p.Name, "mount": &p.Mount, "download": &p.Download}
		err = item.Each([]string{"name", "mount", "download", "env"}, func(key string, value config.Node) (err error) {
			if key != "env" {
				*fields[key], err = value.Text()
				return err
			}
			return value.Each(nil, func(name string, value config.Node) error {
				text, err := value.Text()
				p.Env = append(p.Env, name+"="+text)
				return err
			})
		})
	}
	switch {
	case err != nil:
		return nil, err
	case p.Name == "" || p.Mount != "" && p.Download != "":
		return nil, item.Errorf("a peer needs a name, and either mount or download")
	case p.command() == "":
		found, err := Presets(strings.ToLower(p.Name))
		if err != nil {
			return nil, item.Errorf("%w", err)
		}
		for i := range found {
			found[i].Env = p.Env
		}
		return found, nil
	case p.Mount != "" && !strings.Contains(p.Mount, "{mount}"), p.Download != "" && !strings.Contains(p.Download, "{dir}"):
		return nil, item.Errorf("%s does not say where to put the model; a mount command needs {mount}, and a download command {dir}", p.Name)
	}
	for _, word := range placeholder.FindAllString(p.command(), -1) {
		if word[0] != '$' && !strings.Contains("{endpoint}{bucket}{model}{mount}{cache}{dir}", word) {
			return nil, item.Errorf("%s is not one of {endpoint}, {bucket}, {model}, {mount}, {cache} and {dir}", word)
		}
	}
	return []Peer{p}, nil
}
