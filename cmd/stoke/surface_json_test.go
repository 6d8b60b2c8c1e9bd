package main

// JSON fields: those of package api, and of all that a command can print under --json.

import (
	"cmp"
	"go/ast"
	"go/types"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
)

func (s surface) addJSON(t *testing.T, code codebase) {
	scope := code["stoke.dev/stoke/api"].types.Scope()
	for _, name := range scope.Names() {
		declared, ok := scope.Lookup(name).(*types.TypeName)
		if ok && declared.Exported() && isWireType(declared.Type()) {
			s.addFields("json api."+name+" ", declared.Type(), nil)
		}
	}

	pkg := code["stoke.dev/stoke/cmd/stoke"]
	for path, cmd := range publicCommands() {
		if cmd.Flags().Lookup("json") == nil {
			continue
		}
		prints := pkg.callsOf("(*stoke.dev/stoke/cmd/stoke.reporter).print", pkg.reachedFrom(bodyOf(t, pkg, cmd))...)
		if len(prints) == 0 {
			t.Errorf("%s takes --json, but its fields cannot be found; have its RunE call reporter.print", path)
		}
		for _, call := range prints {
			s.addPrinted(t, "json "+path+" ", pkg, call.Args[0])
		}
	}
}

// isWireType reports whether a type is a struct with a JSON tag, or one that embeds another.
func isWireType(typ types.Type) bool {
	fields, ok := typ.Underlying().(*types.Struct)
	if !ok {
		return false
	}
	for i := range fields.NumFields() {
		if fields.Tag(i) != "" || fields.Field(i).Embedded() {
			return true
		}
	}
	return false
}

// bodyOf finds the source of a command's RunE.
func bodyOf(t *testing.T, pkg *goPackage, cmd *cobra.Command) ast.Node {
	entry := reflect.ValueOf(cmd.RunE).Pointer()
	file, line := runtime.FuncForPC(entry).FileLine(entry)
	for _, function := range nodesOf[*ast.FuncLit](pkg.everything()...) {
		at := pkg.positions.Position(function.Pos())
		if filepath.Base(at.Filename) == filepath.Base(file) && at.Line == line {
			return function
		}
	}
	t.Fatalf("the fields of %s --json cannot be found; make its RunE a function literal", cmd.CommandPath())
	return nil
}

func (s surface) addPrinted(t *testing.T, prefix string, pkg *goPackage, result ast.Expr) {
	typ := pkg.info.TypeOf(result)
	if types.IsInterface(typ) {
		t.Errorf("the fields printed at %v cannot be found; pass a struct", pkg.positions.Position(result.Pos()))
	}
	_, isMap := typ.Underlying().(*types.Map)
	literal, isLiteral := pkg.valueOf(result).(*ast.CompositeLit)
	if !isMap || !isLiteral {
		s.addFields(prefix, typ, nil)
		return
	}
	for _, element := range literal.Elts {
		pair := element.(*ast.KeyValueExpr)
		path, value := prefix+"."+pkg.text(pair.Key), pkg.info.TypeOf(pair.Value)
		s.add(path, jsonKind(value))
		s.addFields(path, value, nil)
	}
}

// addFields adds a line for each field within a type, by its path as jq writes it.
// outer is the structs that lead here, which ends the walk of one that holds itself.
func (s surface) addFields(path string, typ types.Type, outer []*types.Struct) {
	if marshalsItself(typ) {
		return
	}
	switch shape := typ.Underlying().(type) {
	case *types.Struct:
		if !slices.Contains(outer, shape) {
			s.addStruct(path, shape, append(outer, shape))
		}
	case *types.Pointer:
		s.addFields(path, shape.Elem(), outer)
	case interface{ Elem() types.Type }:
		s.addFields(path+"[]", shape.Elem(), outer)
	}
}

func (s surface) addStruct(path string, fields *types.Struct, outer []*types.Struct) {
	for i := range fields.NumFields() {
		field := fields.Field(i)
		name, options, _ := strings.Cut(reflect.StructTag(fields.Tag(i)).Get("json"), ",")
		if field.Embedded() && name == "" {
			s.addFields(path, field.Type(), outer)
			continue
		}
		if name == "-" || !field.Exported() {
			continue
		}
		fieldPath := path + "." + cmp.Or(name, field.Name())
		words := []string{fieldPath, jsonKind(field.Type())}
		if strings.Contains(options, "string") {
			words = append(words, "quoted")
		}
		if strings.Contains(options, "omit") {
			words = append(words, "optional")
		}
		s.add(words...)
		s.addFields(fieldPath, field.Type(), outer)
	}
}

func marshalsItself(typ types.Type) bool {
	methods := types.NewMethodSet(typ)
	return methods.Lookup(nil, "MarshalJSON") != nil || methods.Lookup(nil, "MarshalText") != nil
}

// jsonKind names a type as a reader of the JSON sees it.
func jsonKind(typ types.Type) string {
	if marshalsItself(typ) {
		return typ.String()
	}
	switch shape := typ.Underlying().(type) {
	case *types.Pointer:
		return "nullable " + jsonKind(shape.Elem())
	case *types.Slice:
		return "array of " + jsonKind(shape.Elem())
	case *types.Array:
		return "array of " + jsonKind(shape.Elem())
	case *types.Map:
		return "map of " + jsonKind(shape.Elem())
	case *types.Struct:
		return "object"
	case *types.Basic:
		return basicKind(shape)
	}
	return "any"
}

func basicKind(basic *types.Basic) string {
	switch {
	case basic.Info()&types.IsInteger != 0:
		return "integer"
	case basic.Info()&types.IsFloat != 0:
		return "number"
	case basic.Info()&types.IsBoolean != 0:
		return "boolean"
	}
	return "string"
}
