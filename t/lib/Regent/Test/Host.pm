package Regent::Test::Host;

use v5.26;
use warnings;
use experimental 'signatures';

# A database host: a directory, an address, and an sshd of its own. On loopback, unless a lab gives it a network namespace.

use IO::Socket::IP;
use Regent::Test::Util qw(end_process free_port program run_or_die spawn wait_until);

use Class::Tiny qw(directory key_directory env ssh_ip),
    { ip => '127.0.0.1', prefix => sub { [] }, ssh_port => sub { free_port() } };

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

1;
