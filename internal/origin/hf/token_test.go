package hf

import (
	"os"
	"os/user"
	"path/filepath"
	"strings"
	"testing"
)

func onlyEnv(t *testing.T, settings string) {
	for _, name := range []string{"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HOME", "XDG_CACHE_HOME", "HOME"} {
		t.Setenv(name, "")
	}
	for setting := range strings.FieldsSeq(settings) {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
}

func TestTheTokenIsFoundAsTheHubsClientFindsIt(t *testing.T) {
	home := t.TempDir()
	files := map[string]string{".cache/huggingface/token": "default", "xdg/huggingface/token": "xdg", "hf/token": "home", "file": "path"}
	for name, text := range files {
		path := filepath.Join(home, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text+"\r\n"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for settings, want := range map[string]string{
		"":                                      "default",
		"XDG_CACHE_HOME=~/xdg":                  "xdg",
		"XDG_CACHE_HOME=~/xdg HF_HOME=$HOME/hf": "home",
		"HF_HOME=~/hf HF_TOKEN_PATH=${HOME}/file": "path",
		"HUGGING_FACE_HUB_TOKEN=old":              "old",
		"HUGGING_FACE_HUB_TOKEN=old HF_TOKEN=new": "new",
	} {
		onlyEnv(t, "HOME="+home+" "+settings)
		if got := token(); got != want {
			t.Errorf("%q gave %q", settings, got)
		}
	}
}

// A system service has no HOME.
func TestWithoutHOMETheTokenIsInTheAccountsHome(t *testing.T) {
	account, err := user.Current()
	if err != nil {
		t.Skip("this user has no account:", err)
	}
	onlyEnv(t, "")
	if got, want := tokenPath(), filepath.Join(account.HomeDir, ".cache/huggingface/token"); got != want {
		t.Errorf("got %s; want %s", got, want)
	}
}
