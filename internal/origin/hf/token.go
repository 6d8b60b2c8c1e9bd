package hf

// Where the token comes from: the places that huggingface_hub looks in, in its order.

import (
	"cmp"
	"os"
	"os/user"
	"path/filepath"
	"strings"
)

// token is read at each request, so a new login needs no restart.
func token() string {
	for _, name := range []string{"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"} {
		if text := cleanToken(os.Getenv(name)); text != "" {
			return text
		}
	}
	text, _ := os.ReadFile(tokenPath()) // Public repos need none.
	return cleanToken(string(text))
}

func cleanToken(text string) string {
	return strings.TrimSpace(strings.NewReplacer("\uFEFF", "", "\r", "", "\n", "").Replace(text))
}

// tokenPath expands ~ and variables, which a service's environment holds as they were typed.
func tokenPath() string {
	cache := cmp.Or(os.Getenv("XDG_CACHE_HOME"), "~/.cache")
	hfHome := cmp.Or(os.Getenv("HF_HOME"), cache+"/huggingface")
	path := cmp.Or(os.Getenv("HF_TOKEN_PATH"), hfHome+"/token")
	if rest, inHome := strings.CutPrefix(path, "~/"); inHome {
		path = filepath.Join(home(), rest)
	}
	return os.Expand(path, func(name string) string { return cmp.Or(os.Getenv(name), "$"+name) })
}

// home falls back on the user's account, since a system service has no HOME.
func home() string {
	if dir := os.Getenv("HOME"); dir != "" {
		return dir
	}
	account, err := user.Current()
	if err != nil {
		return "/"
	}
	return account.HomeDir
}
