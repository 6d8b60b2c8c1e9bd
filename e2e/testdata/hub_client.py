"""Download with the real Hub client: REPO REVISION FOLDER. Print the commit, and try what is missing."""

import shutil
import sys
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download

repo, revision, folder = sys.argv[1:]
snapshot = Path(snapshot_download(repo, revision=revision))
shutil.copytree(snapshot, folder, dirs_exist_ok=True)
assert sorted(HfApi().list_repo_files(repo, revision=revision)) == sorted(
    str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()
)
for error, args in {
    errors.RepositoryNotFoundError: ("org/nope", "config.json", "main"),
    errors.RevisionNotFoundError: (repo, "config.json", "nope"),
    errors.RemoteEntryNotFoundError: (repo, "nope.json", revision),
}.items():
    try:
        hf_hub_download(args[0], args[1], revision=args[2])
    except error:
        continue
    sys.exit(f"{args} did not raise {error}")
print(snapshot.name)
