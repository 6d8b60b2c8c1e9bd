"""Make the real clients' calls to a daemon that serves LOCAL/text as org/text, and asks for a token."""

import hashlib
import sys
from pathlib import Path

import huggingface_hub as hub
import transformers
from huggingface_hub import errors

REPO = "org/text"
local = Path(sys.argv[1]) / "text"
files = {str(path.relative_to(local)): path.read_bytes() for path in local.rglob("*") if path.is_file()}


def raises(error, call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except error:
        return True
    return False


def generate(model, **kwargs):
    pipeline = transformers.pipeline(model=model, **kwargs)
    return pipeline.task, pipeline("w1 w2", max_new_tokens=4, do_sample=False)


assert generate(REPO) == generate(str(local), task="text-generation")

assert hub.whoami()["name"] == "reader"
assert raises(errors.HfHubHTTPError, hub.whoami, token="wrong")
hub.auth_check(REPO)
assert raises(errors.RepositoryNotFoundError, hub.auth_check, "org/nope")
assert raises(errors.HfHubHTTPError, hub.auth_check, REPO, write=True)
assert hub.repo_exists(REPO) and not hub.repo_exists("org/nope")
assert hub.file_exists(REPO, "config.json") and not hub.file_exists(REPO, "nope")
assert sorted(hub.list_repo_files(REPO)) == sorted(files)
assert len(hub.list_repo_files("org/many")) == 1500

info = hub.model_info(REPO, files_metadata=True)
siblings = {sibling.rfilename: sibling for sibling in info.siblings}
assert {name: sibling.size for name, sibling in siblings.items()} == {name: len(data) for name, data in files.items()}
assert siblings["model.safetensors"].lfs.sha256 == hashlib.sha256(files["model.safetensors"]).hexdigest()

refs = hub.list_repo_refs(REPO, include_pull_requests=True)
assert [(branch.name, branch.target_commit) for branch in refs.branches] == [("main", info.sha)]
assert [commit.commit_id for commit in hub.list_repo_commits(REPO)] == [info.sha]

config, folder = hub.get_paths_info(REPO, ["config.json", "nope", "notes"], expand=True)
assert (config.blob_id, config.last_commit.oid) == (siblings["config.json"].blob_id, info.sha)
assert isinstance(folder, hub.RepoFolder)
assert "lm_head.weight" in hub.get_safetensors_metadata(REPO).weight_map

fs = hub.HfFileSystem()
assert fs.glob(f"{REPO}/**/*.txt") == [f"{REPO}/notes/a b.txt"]
assert fs.read_bytes(f"{REPO}/notes/a b.txt") == files["notes/a b.txt"]
assert fs.read_bytes(f"{REPO}/model.safetensors", start=-100) == files["model.safetensors"][-100:]
assert fs.modified(f"{REPO}/config.json") <= fs.modified(REPO)
