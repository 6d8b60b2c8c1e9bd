//go:build !cgo

package gpuload

// OpenInventory gives an inventory with no devices, since NVML needs cgo.
func OpenInventory() *Inventory {
	return &Inventory{absent: "this build has no GPU support; build it with cgo and a C compiler"}
}
