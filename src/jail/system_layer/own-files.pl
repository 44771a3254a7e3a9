# dpkg runs this before it acts. It links each file that it replaces, and changes the mode of each set-id file that it
# removes. An overlay refuses both for a file of the host's root, so those files become the sandbox's own copies first.
use strict;

sub output { open(my $from, '-|', @_) or die "cannot run $_[0]: $!\n"; map { chomp; $_ } <$from> }

sub replaced_files {
    open(my $command, '<', '/proc/' . getppid() . '/cmdline') or die "cannot read dpkg's arguments: $!\n";
    my (undef, @arguments) = split /\0/, <$command>;
    my @archives = grep { /\.deb$/ && -f } map { -d $_ ? output('find', '-L', $_, '-name', '*.deb') : $_ } @arguments;
    my %replaced = map { $_ => 1 } map { /(?:^|,)\s*([^\s,:(]+)/g }
        map { output('dpkg-deb', '--show', '--showformat=${Package},${Replaces}', $_) } @archives or return;
    my @installed = grep { $replaced{s/:.*//r} } output('dpkg-query', '--show', '--showformat=${binary:Package}\n')
        or return;
    map { m{(/.*)} } output('dpkg-query', '--listfiles', @installed);
}

sub set_id_files { output(qw{find /usr -xdev ( -path /usr/share -o ! -readable ) -prune -o -type f -perm /6000 -print}) }

my $own = (stat '/etc')[4];
for my $file ($ENV{DPKG_HOOK_ACTION} =~ /^(remove|purge)$/ ? set_id_files() : replaced_files()) {
    my @status = lstat $file or next;
    -f _ && $status[4] != $own && open(my $old, '<:raw', $file) or next;
    my $copy = "$file.fumehood-new";
    open(my $new, '>:raw', $copy) or die "cannot copy $file: $!\n";
    local $/ = \(1 << 20);
    print $new $_ while <$old>;
    close($new) && chmod($status[2] & 0777, $copy) && utime($status[8], $status[9], $copy) && rename($copy, $file)
        or die "cannot copy $file: $!\n";
}
