package main

// The binary's own packages, parsed and type-checked, for what cannot be asked at run time.

import (
	"bytes"
	"encoding/json"
	"go/ast"
	"go/constant"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"testing"
)

// A codebase is packages, by import path.
type codebase map[string]*goPackage

type goPackage struct {
	positions *token.FileSet
	files     []*ast.File
	types     *types.Package
	info      *types.Info
}

type listedPackage struct {
	ImportPath, Dir, Export string
	GoFiles, CgoFiles       []string
	Module                  struct{ Main bool }
}

func loadCode(t *testing.T) codebase {
	listing := output(t, "go", "list", "-deps", "-export", "-json=ImportPath,Dir,Export,GoFiles,CgoFiles,Module", ".")
	listed := map[string]listedPackage{}
	for in := json.NewDecoder(bytes.NewReader(listing)); in.More(); {
		var p listedPackage
		must(t, in.Decode(&p))
		listed[p.ImportPath] = p
	}
	positions := token.NewFileSet()
	compiled := importer.ForCompiler(positions, "gc", func(path string) (io.ReadCloser, error) { return os.Open(listed[path].Export) })
	code := codebase{}
	for path, p := range listed {
		if p.Module.Main {
			code[path] = checkPackage(t, p, positions, compiled)
		}
	}
	return code
}

func checkPackage(t *testing.T, p listedPackage, positions *token.FileSet, compiled types.Importer) *goPackage {
	pkg := &goPackage{positions: positions, info: &types.Info{
		Types: map[ast.Expr]types.TypeAndValue{},
		Defs:  map[*ast.Ident]types.Object{},
		Uses:  map[*ast.Ident]types.Object{},
	}}
	for _, name := range append(p.GoFiles, p.CgoFiles...) {
		file, err := parser.ParseFile(positions, filepath.Join(p.Dir, name), nil, parser.SkipObjectResolution)
		must(t, err)
		pkg.files = append(pkg.files, file)
	}
	// The compiler has accepted the package, so the only errors are about C's types.
	checker := types.Config{Importer: compiled, FakeImportC: true, Error: func(error) {}}
	var err error
	pkg.types, err = checker.Check(p.ImportPath, positions, pkg.files, pkg.info)
	if len(p.CgoFiles) == 0 {
		must(t, err)
	}
	return pkg
}

// constants gives the constant strings that match, also those that are sums of others.
func (c codebase) constants(pattern *regexp.Regexp) (found []string) {
	for _, pkg := range c {
		for expr := range pkg.info.Types {
			text := pkg.text(expr)
			if pattern.MatchString(text) {
				found = append(found, text)
			}
		}
	}
	return found
}

// text gives the value of a constant string, and "" for any other expression.
func (p *goPackage) text(expr ast.Expr) string {
	value := p.info.Types[expr].Value
	if value == nil || value.Kind() != constant.String {
		return ""
	}
	return constant.StringVal(value)
}

func (p *goPackage) everything() (nodes []ast.Node) {
	for _, file := range p.files {
		nodes = append(nodes, file)
	}
	return nodes
}

// nodesOf gives the nodes of one type within some others.
func nodesOf[T ast.Node](within ...ast.Node) (found []T) {
	for _, root := range within {
		for node := range ast.Preorder(root) {
			match, ok := node.(T)
			if ok {
				found = append(found, match)
			}
		}
	}
	return found
}

// callsOf gives the calls of a method, which is named as types.Func.FullName does.
func (p *goPackage) callsOf(method string, within ...ast.Node) (calls []*ast.CallExpr) {
	for _, call := range nodesOf[*ast.CallExpr](within...) {
		selector, ok := call.Fun.(*ast.SelectorExpr)
		if !ok {
			continue
		}
		called, ok := p.info.Uses[selector.Sel].(*types.Func)
		if ok && called.FullName() == method {
			calls = append(calls, call)
		}
	}
	return calls
}

// valueOf gives what a variable was declared with. Any other expression is its own value.
func (p *goPackage) valueOf(expr ast.Expr) ast.Expr {
	name, ok := expr.(*ast.Ident)
	if !ok {
		return expr
	}
	declared := p.info.Uses[name].Pos()
	for _, assign := range nodesOf[*ast.AssignStmt](p.everything()...) {
		if len(assign.Lhs) == 1 && assign.Lhs[0].Pos() == declared {
			return assign.Rhs[0]
		}
	}
	for _, spec := range nodesOf[*ast.ValueSpec](p.everything()...) {
		if len(spec.Values) == 1 && spec.Names[0].Pos() == declared {
			return spec.Values[0]
		}
	}
	return expr
}

// reachedFrom gives a function, and those of the package that it uses, directly or not.
func (p *goPackage) reachedFrom(start ast.Node) []ast.Node {
	unreached := map[types.Object]ast.Node{}
	for _, decl := range nodesOf[*ast.FuncDecl](p.everything()...) {
		unreached[p.info.Defs[decl.Name]] = decl
	}
	reached := []ast.Node{start}
	for i := 0; i < len(reached); i++ {
		for _, name := range nodesOf[*ast.Ident](reached[i]) {
			used := p.info.Uses[name]
			if unreached[used] != nil {
				reached = append(reached, unreached[used])
				delete(unreached, used)
			}
		}
	}
	return reached
}
