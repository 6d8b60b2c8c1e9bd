package fusefs

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

func TestAnOpenNodeHasOneVersionAndOneEpoch(t *testing.T) {
	changes := map[string]Attr{
		"version": {Size: 5, Version: "2"},
		"epoch":   {Size: fileSize, Version: "1", Epoch: 1},
		"type":    {Dir: true},
	}
	for name, next := range changes {
		withRig(t, func(r *rig) {
			first := r.lookup("w")
			if again := r.lookup("w"); again.NodeId != first.NodeId {
				t.Errorf("an unchanged file went from node %d to %d", first.NodeId, again.NodeId)
			}
			r.open()
			r.daemon.attrs["w"] = next
			second := r.lookup("w")
			if second.NodeId == first.NodeId || second.Ino != first.Ino {
				t.Errorf("a new %s gave %v after %v; want a new node with the same inode number", name, &second, &first)
			}
			var old fuse.AttrOut
			r.GetAttr(nil, &fuse.GetAttrIn{InHeader: fuse.InHeader{NodeId: first.NodeId}}, &old)
			if old.Size != fileSize {
				t.Errorf("a new %s changed the old node's size to %d", name, old.Size)
			}
		})
	}
}

func TestAFileKeepsItsNodeWhenItCompletes(t *testing.T) {
	withRig(t, func(r *rig) {
		first := r.lookup("w")
		r.daemon.attrs["w"] = Attr{Size: fileSize, Version: "1", Whole: true}
		if r.lookup("w").NodeId != first.NodeId {
			t.Error("the kernel's pages of it are lost, and an overlay on it is stale")
		}
	})
}

func TestALinkIsTheNodeOfOneVersion(t *testing.T) {
	withRig(t, func(r *rig) {
		r.daemon.attrs["link"] = Attr{Size: fileSize, Version: "1", SameAs: "w"}
		first := r.lookup("w")
		r.daemon.attrs["w"] = Attr{Size: 5, Version: "2"}
		second := r.lookup("w")
		if link := r.lookup("link"); link.NodeId != first.NodeId {
			t.Errorf("the link is node %d, and the two versions are %d and %d", link.NodeId, first.NodeId, second.NodeId)
		}
	})
}

func TestTheKernelRemembersOnlyTheNamesOfFolders(t *testing.T) {
	withRig(t, func(r *rig) {
		r.daemon.attrs["d"] = Attr{Dir: true}
		file, folder := r.lookup("w"), r.lookup("d")
		if file.EntryTimeout() != 0 || folder.EntryTimeout() != time.Minute {
			t.Errorf("a file's name lasts %v, and a folder's %v", file.EntryTimeout(), folder.EntryTimeout())
		}
	})
}

func TestANodeLastsUntilEveryLookupIsForgotten(t *testing.T) {
	withRig(t, func(r *rig) {
		id := r.lookup("w").NodeId
		r.lookup("w")
		r.Forget(id, 1)
		if r.lookup("w").NodeId != id {
			t.Fatal("a node went while the kernel had it")
		}
		r.Forget(id, 2)
		r.Forget(fuse.FUSE_ROOT_ID, 1)
		if len(r.nodes) != 1 || len(r.byKey) != 1 {
			t.Errorf("%d nodes and %d keys are left; want the root's", len(r.nodes), len(r.byKey))
		}
		if r.lookup("w").NodeId == id {
			t.Error("a node's ID was used again")
		}
	})
}

func TestAListingStaysTheSameUntilItIsRewound(t *testing.T) {
	withRig(t, func(r *rig) {
		var folder fuse.OpenOut
		r.mustBe(fuse.OK, r.OpenDir(nil, &fuse.OpenIn{InHeader: fuse.InHeader{NodeId: fuse.FUSE_ROOT_ID}}, &folder))
		lists := func(offset uint64, name string) bool {
			buf := make([]byte, 4096)
			r.mustBe(fuse.OK, r.ReadDir(nil, &fuse.ReadIn{Fh: folder.Fh, Offset: offset}, fuse.NewDirEntryList(buf, offset)))
			return bytes.Contains(buf, []byte(name))
		}
		r.daemon.listing = []Attr{{Name: "first"}, {Name: "second"}}
		seen := []bool{lists(0, "first")}
		r.daemon.listing = []Attr{{Name: "other"}}
		seen = append(seen, lists(3, "first"), lists(3, "second"), lists(0, "other"))
		if got := fmt.Sprint(seen); got != "[true false true true]" {
			t.Errorf("got %s", got)
		}
	})
}
