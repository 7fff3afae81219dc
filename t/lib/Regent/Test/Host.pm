package Regent::Test::Host;

use v5.26;
use warnings;
use experimental 'signatures';

# A database host: a directory, an address, and an sshd of its own. On loopback, unless a lab gives it a network namespace.

use IO::Socket::IP;
use Path::Tiny 'path';
use Regent::Test::Util qw(checkout end_process free_port program run_or_die spawn wait_until);

# `keeper` is the process that holds a lab host's namespaces.
use Class::Tiny qw(directory key_directory env ssh_ip keeper),
    { ip => '127.0.0.1', prefix => sub { [] }, ssh_port => sub { free_port() } };

use constant BOOT_ID => '/proc/sys/kernel/random/boot_id';

# A value for `env`.
use constant ONLY_PERL_BASE => 'PERL5OPT=-MRegent::Test::PerlBase PERL5LIB=' . checkout . '/t/lib';

sub start ($self, $command, %options) { return spawn([$self->prefix->@*, @$command], %options) }
sub run   ($self, @command)           { return run_or_die($self->prefix->@*, @command) }

# HOME holds no key and PERL5LIB is not set: nothing of Regent is here, and the hosts have no SSH to each other.
sub start_sshd ($self) {
    my ($directory, $keys) = ($self->directory, $self->key_directory);
    mkdir '/run/sshd' if $> == 0;
    my %settings = (
        ListenAddress          => $self->ssh_ip // $self->ip,
        Port                   => $self->ssh_port,
        HostKey                => "$keys/host",
        AuthorizedKeysFile     => "$keys/manager.pub",
        PidFile                => 'none',
        StrictModes            => 'no',
        UsePAM                 => 'no',
        PasswordAuthentication => 'no',
        SetEnv                 => "HOME=$directory " . ($self->env // ''),
        KexAlgorithms          => 'curve25519-sha256',
        MaxStartups            => 200,
        Subsystem              => 'sftp internal-sftp',                      # for MHA's scp
    );
    $self->{sshd} = $self->start(
        [program('sshd'), qw(-D -e -f /dev/null), map { "-o$_=$settings{$_}" } sort { $b cmp $a } keys %settings],
        log => "$directory/sshd.log");
    return wait_until 'sshd listens',
        sub { IO::Socket::IP->new(PeerHost => $self->ssh_ip // $self->ip, PeerPort => $self->ssh_port, Timeout => 1) };
}

sub sshd_pid  ($self) { return $self->{sshd} }
sub stop_sshd ($self) { return end_process(delete $self->{sshd}) }

sub boot_id ($self) { return $self->run('cat', BOOT_ID) =~ s/\s+//r }

# For a host with mounts of its own. The file is written in place, since the mount holds on to its inode.
sub renew_boot_id ($self) {
    my $file     = $self->directory->child('boot_id');
    my $is_bound = $file->exists;
    $file->append({ truncate => 1 }, path('/proc/sys/kernel/random/uuid')->slurp);
    return $is_bound || $self->run(qw(mount --bind), $file, BOOT_ID);
}

# Ends all that runs on a lab host, a guard that has left its session too. Its kernel would go on sending what is in
# the sockets, so they go as well.
sub halt ($self) {
    wait_until 'the host has halted', sub { !kill KILL => $self->processes };
    return $self->run(program('ss'), qw(--kill --tcp state connected));
}

# Only what the test started on this host is in its network namespace.
sub processes ($self) {
    my $keeper    = $self->keeper                    // return;
    my $namespace = readlink("/proc/$keeper/ns/net") // return;
    my @pids      = map { m{(\d+)\z} } glob '/proc/[0-9]*';
    return grep { $_ != $keeper && (readlink("/proc/$_/ns/net") // '') eq $namespace } @pids;
}

1;
