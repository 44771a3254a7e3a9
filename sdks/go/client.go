// Package fumehood runs commands and code in sandboxes, on this machine or on a Fumehood server.
package fumehood

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"time"
)

// Client is safe for use by several goroutines.
type Client struct {
	url, token string
	http       *http.Client
	stop       func() error
}

// NewClient returns a client of the server at a URL.
func NewClient(url, token string) *Client {
	// The server closes a connection that has been idle for ten seconds.
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, IdleConnTimeout: 5 * time.Second, MaxIdleConnsPerHost: 32}
	return &Client{url: strings.TrimRight(url, "/") + "/v1", token: strings.TrimSpace(token), http: &http.Client{Transport: transport}}
}

// Connect returns a client of the server in FUMEHOOD_URL and FUMEHOOD_TOKEN, or else of the Fumehood on this machine.
func Connect() (*Client, error) {
	if url := os.Getenv("FUMEHOOD_URL"); url != "" {
		return NewClient(url, os.Getenv("FUMEHOOD_TOKEN")), nil
	}
	program := os.Getenv("FUMEHOOD_BINARY")
	if program == "" {
		program = "fumehood"
	}
	// It finds or starts the daemon, and ends when its input does.
	server := exec.Command(program, "serve", "--private")
	server.Stderr = os.Stderr
	stdin, err := server.StdinPipe()
	var stdout io.Reader
	if err == nil {
		stdout, err = server.StdoutPipe()
	}
	if err == nil {
		err = server.Start()
	}
	if err != nil {
		remedy := "Install Fumehood, or set FUMEHOOD_BINARY or FUMEHOOD_URL"
		return nil, &Error{CodeUnavailable, fmt.Sprintf("cannot start %s: %v. %s", program, err, remedy)}
	}
	stop := func() error {
		stdin.Close()
		return server.Wait()
	}
	var told struct{ URL, Token string }
	if line, _ := bufio.NewReader(stdout).ReadBytes('\n'); json.Unmarshal(line, &told) != nil {
		return nil, &Error{CodeUnavailable, fmt.Sprintf("%s did not start (%v), and has said why on stderr", program, stop())}
	}
	client := NewClient(told.URL, told.Token)
	client.stop = stop
	return client, nil
}

// Close ends the client. On this machine that ends its sandboxes too, unless they are persistent.
func (c *Client) Close() error {
	c.http.CloseIdleConnections()
	if c.stop == nil {
		return nil
	}
	return c.stop()
}

// Create returns a sandbox with a client of its own, which its Close ends too.
func Create(ctx context.Context, options CreateOptions) (*Sandbox, error) {
	client, err := Connect()
	if err != nil {
		return nil, err
	}
	sandbox, err := client.Create(ctx, options)
	if err != nil {
		client.Close()
		return nil, err
	}
	sandbox.ownsClient = true
	return sandbox, nil
}

// Create starts a sandbox. Close it when you are done.
func (c *Client) Create(ctx context.Context, options CreateOptions) (*Sandbox, error) {
	var key [16]byte
	if _, err := rand.Read(key[:]); err != nil {
		return nil, err
	}
	header := map[string]string{"Idempotency-Key": hex.EncodeToString(key[:])}
	for try := 1; ; try++ {
		created, err := call[Created](ctx, c, request{method: "POST", path: "/sandboxes", header: header, body: options})
		if err == nil {
			return &Sandbox{ID: created.SandboxID, Created: created, client: c, isKept: options.Persistent}, nil
		} else if !errors.Is(err, ErrDisconnected) || try == 3 || sleep(ctx, 500*time.Millisecond) != nil {
			return nil, err
		}
	}
}

// Get returns a sandbox that exists, by its id or name. Its Close does not destroy it.
func (c *Client) Get(id string) *Sandbox {
	return &Sandbox{ID: id, client: c, isKept: true}
}

// List returns the sandboxes, snapshots and templates.
func (c *Client) List(ctx context.Context) (Listing, error) {
	return call[Listing](ctx, c, request{method: "GET", path: "/sandboxes"})
}

// DestroySnapshot deletes a snapshot, by its id or name.
func (c *Client) DestroySnapshot(ctx context.Context, id string) error {
	_, err := call[Destroyed](ctx, c, request{method: "DELETE", path: "/snapshots/" + url.PathEscape(id)})
	return err
}
