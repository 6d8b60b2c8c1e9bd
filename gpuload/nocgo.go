//go:build !cgo

package gpuload

import "errors"

const noCgo = "this build has no GPU support; build it with cgo and a C compiler"

// OpenInventory gives an inventory with no devices, since NVML needs cgo.
func OpenInventory() *Inventory { return &Inventory{absent: noCgo} }

func cudaTiers(func(deviceBytes int64) int64) func() ([]*tier, error) {
	return func() ([]*tier, error) { return nil, errors.New(noCgo) }
}
