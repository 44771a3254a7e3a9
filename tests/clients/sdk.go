// The Go SDK against a server whose connection breaks at the word SNAP.
package main

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"example.com/fumehood"
)

func must[T any](value T, err error) T {
	expect(err, nil)
	return value
}

func expect(got, wanted any) {
	if got != wanted {
		panic(fmt.Sprintf("got %q, wanted %q", got, wanted))
	}
}

func main() {
	ctx, plain := context.Background(), fumehood.ExecOptions{}
	client := must(fumehood.Connect())
	defer client.Close()
	sandbox := must(client.Create(ctx, fumehood.CreateOptions{Name: "dev", AllowHosts: []string{}}))

	var heard strings.Builder
	breaks := `echo SNAP; sleep 0.3; printf '\377' >&2; echo SNAP again; sleep 0.3; exit 3`
	result := must(sandbox.Stream(ctx, breaks, plain, fumehood.Output{Stdout: &heard}))
	expect(fmt.Sprint(result.ExitCode, result.Stdout, result.Stderr, heard.String()), "3SNAP\nSNAP again\n\xffSNAP\nSNAP again\n")

	brief, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	_, err := sandbox.Exec(brief, "sleep 601", plain)
	expect(err, context.DeadlineExceeded)
	expect(must(sandbox.Process("p2").Wait(ctx, fumehood.Output{})).ExitCode, int64(137))

	watcher := must(sandbox.Watch(ctx, "."))
	must(sandbox.Upload(ctx, "folder", "."))
	for must(watcher.Next()).Path != "inner/a.txt" {
	}
	watcher.Close()
	must(sandbox.Upload(ctx, "folder/inner/a.txt", "b.txt"))
	must(sandbox.WriteFile(ctx, "bytes", []byte{255, 0}))
	expect(string(must(client.Get("dev").ReadFile(ctx, "b.txt")))+string(must(sandbox.ReadFile(ctx, "bytes"))), "uploaded\xff\x00")
	archive := must(sandbox.DownloadArchive(ctx, "inner"))
	expect(must(tar.NewReader(archive).Next()).Name, "./")
	archive.Close()

	process := must(sandbox.Start(ctx, "rev", plain))
	expect(process.Write(ctx, "abc\n"), nil)
	expect(process.CloseInput(ctx), nil)
	expect(must(process.Wait(ctx, fumehood.Output{})).Stdout, "cba\n")

	saved := must(sandbox.Snapshot(ctx, fumehood.SnapshotOptions{}))
	fork := must(client.Create(ctx, fumehood.CreateOptions{FromSnapshot: saved.SnapshotID}))
	expect(must(fork.RunCode(ctx, "open('b.txt').read()", fumehood.RunCodeOptions{})).Result, "'uploaded'")
	expect(client.DestroySnapshot(ctx, saved.SnapshotID), nil)
	expect(len(must(client.List(ctx)).Sandboxes), 2)
	expect(fork.Close(), nil)
	expect(sandbox.Close(), nil)

	var refusal *fumehood.Error
	_, err = sandbox.Exec(ctx, "true", plain)
	expect(errors.As(err, &refusal) && refusal.Code == fumehood.CodeNotFound, true)
	fmt.Println("ok")
}
