package fumehood

import (
	"context"
	"errors"
	"net/url"
)

// Sandbox is one sandbox. Its methods are safe for use by several goroutines.
type Sandbox struct {
	ID string
	// Created has its isolation, limits and warnings, if this client made it.
	Created Created

	client             *Client
	isKept, ownsClient bool
}

// Close destroys the sandbox, unless it is persistent or came from Get.
func (s *Sandbox) Close() error {
	if s.ownsClient {
		defer s.client.Close()
	}
	if s.isKept {
		return nil
	}
	var refusal *Error
	if _, err := s.Destroy(context.Background()); !errors.As(err, &refusal) || refusal.Code != CodeNotFound {
		return err
	}
	return nil
}

// Destroy ends the sandbox, whatever its kind.
func (s *Sandbox) Destroy(ctx context.Context) (Destroyed, error) {
	return call[Destroyed](ctx, s.client, request{method: "DELETE", path: s.path("")})
}

// RunCode runs code as in a notebook: variables last from one call to the next.
func (s *Sandbox) RunCode(ctx context.Context, code string, options RunCodeOptions) (CodeResult, error) {
	return post[CodeResult](ctx, s, "run_code", struct {
		Code string `json:"code"`
		RunCodeOptions
	}{code, options})
}

// Snapshot saves all that the sandbox has written.
func (s *Sandbox) Snapshot(ctx context.Context, options SnapshotOptions) (SnapshotTaken, error) {
	return post[SnapshotTaken](ctx, s, "snapshot", options)
}

// Changes shows how the workspace differs from the folder that it is a copy of.
func (s *Sandbox) Changes(ctx context.Context, options ChangesOptions) (ChangeList, error) {
	return post[ChangeList](ctx, s, "changes", options)
}

// Apply writes those changes into that folder.
func (s *Sandbox) Apply(ctx context.Context, options ApplyOptions) (Applied, error) {
	return post[Applied](ctx, s, "apply", options)
}

// Expose returns a URL on the server's loopback for a port of the sandbox.
func (s *Sandbox) Expose(ctx context.Context, port int) (string, error) {
	exposed, err := post[struct{ URL string }](ctx, s, "expose", map[string]int{"port": port})
	return exposed.URL, err
}

func (s *Sandbox) path(rest string) string {
	return "/sandboxes/" + url.PathEscape(s.ID) + rest
}

func post[T any](ctx context.Context, s *Sandbox, tool string, body any) (T, error) {
	return call[T](ctx, s.client, request{method: "POST", path: s.path("/" + tool), body: body})
}
