package fumehood

import (
	"archive/tar"
	"context"
	"encoding/base64"
	"encoding/json"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"
)

// ReadFile returns a whole file.
func (s *Sandbox) ReadFile(ctx context.Context, path string) ([]byte, error) {
	content, err := s.Download(ctx, path)
	if err != nil {
		return nil, err
	}
	defer content.Close()
	return io.ReadAll(content)
}

// WriteFile writes up to 12 MiB. Upload takes any size.
func (s *Sandbox) WriteFile(ctx context.Context, path string, content []byte) (FileWritten, error) {
	body := map[string]string{"path": path, "content": base64.StdEncoding.EncodeToString(content), "encoding": "base64"}
	return post[FileWritten](ctx, s, "write_file", body)
}

// Download returns a file's content, which the caller must close.
func (s *Sandbox) Download(ctx context.Context, path string) (io.ReadCloser, error) {
	return s.client.open(ctx, request{method: "GET", path: s.at("file", path)})
}

// DownloadArchive returns a folder as a tar archive, which the caller must close.
func (s *Sandbox) DownloadArchive(ctx context.Context, path string) (io.ReadCloser, error) {
	return s.client.open(ctx, request{method: "GET", path: s.at("archive", path)})
}

// Upload sends a file, or all that is in a folder, to a path in the sandbox. "." is /workspace.
func (s *Sandbox) Upload(ctx context.Context, source, path string) (Uploaded, error) {
	info, err := os.Stat(source)
	if err != nil {
		return Uploaded{}, err
	}
	route, content := "file", func() (io.ReadCloser, error) { return os.Open(source) }
	if info.IsDir() {
		route, content = "archive", func() (io.ReadCloser, error) {
			reader, writer := io.Pipe()
			go func() { writer.CloseWithError(pack(source, tar.NewWriter(writer))) }()
			return reader, nil
		}
	}
	return call[Uploaded](ctx, s.client, request{method: "PUT", path: s.at(route, path), content: content})
}

// Watcher tells what changes in a folder.
type Watcher struct {
	stream *events
}

// Watch begins to watch a folder and all beneath it, but for the folders that skip names.
func (s *Sandbox) Watch(ctx context.Context, path string, skip ...string) (*Watcher, error) {
	place := s.at("watch", path)
	if len(skip) > 0 {
		place += "&skip=" + url.QueryEscape(strings.Join(skip, ","))
	}
	stream, err := s.client.events(ctx, request{method: "GET", path: place})
	if err != nil {
		return nil, err
	}
	return &Watcher{stream}, nil
}

// Next waits for a change. It returns io.EOF once the folder has gone.
func (w *Watcher) Next() (change FileChange, err error) {
	for {
		next, err := w.stream.next()
		if err != nil {
			return change, err
		} else if next.name == "end" {
			return change, io.EOF
		} else if next.name == "change" {
			err = json.Unmarshal(next.data, &change)
			return change, err
		}
	}
}

// Close ends the watch.
func (w *Watcher) Close() error {
	return w.stream.Close()
}

func (s *Sandbox) at(route, path string) string {
	return s.path("/" + route + "?path=" + url.QueryEscape(path))
}

func pack(folder string, archive *tar.Writer) error {
	err := fs.WalkDir(os.DirFS(folder), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." || entry.Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 {
			return err
		}
		return packEntry(filepath.Join(folder, name), name, entry, archive)
	})
	if err != nil {
		return err
	}
	return archive.Close()
}

func packEntry(path, name string, entry fs.DirEntry, archive *tar.Writer) error {
	info, err := entry.Info()
	if err != nil {
		return err
	}
	// Only a link has one.
	target, _ := os.Readlink(path)
	header, err := tar.FileInfoHeader(info, target)
	if err != nil {
		return err
	}
	header.Name = name
	if err := archive.WriteHeader(header); err != nil || !info.Mode().IsRegular() {
		return err
	}
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(archive, file)
	return err
}
