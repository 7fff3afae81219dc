package Regent::Command::Monitor;

use v5.26;
use warnings;
use experimental 'signatures';

use parent 'Regent::Command';

use DBI;
use IO::Socket::IP;
use Path::Tiny 'path';
use Regent::Config::Parameters 'read_value';
use Regent::Node::Bundle;
use Regent::Service::Monitor;
use Regent::Service::Supervisor;
use Regent::Util::Error 'fail';
use Regent::Util::Log;

sub flags ($self) { return qw(conf-dir=s@ observe etcd=s listen=s token-file=s log-format=s syslog:s) }

sub run ($self) {
    $self->_check_options;
    return $self->_monitor($self->single_conf)->run->get
        if !$self->is_fleet && !$self->option('listen') && !$ENV{NOTIFY_SOCKET};

    # What is loaded before the fork is shared by all watchers.
    require Regent::Service::Election if $self->option('etcd');
    require $_
        for
        qw(Regent/Server/Dialect/MariaDB.pm Regent/Server/Dialect/MySQL.pm Regent/Route/Hooks.pm IO/Async/Timer/Periodic.pm IO/Async/Future.pm
        IO/Async/Process.pm IO/Async/Internals/ChildManager.pm Log/Dispatch.pm Log/Dispatch/Code.pm
        Net/OpenSSH/ShellQuoter/POSIX.pm);
    DBI->install_driver('mysql');
    Regent::Node::Bundle::program();

    my $watch = sub ($file, $socket) {
        close $self->{listener} if $self->{listener};
        my $monitor = $self->_monitor($file);
        Regent::Service::Supervisor::report_to($socket, $monitor);
        $monitor->run->get;
    };
    return Regent::Service::Supervisor->new(
        files => sub { $self->config_files },
        watch => $watch,
        web   => scalar $self->_web,
        log   => Regent::Util::Log->new($self->_logging)
    )->run;
}

sub _check_options ($self) {
    $self->single_conf if !$self->is_fleet;
    fail(usage => '--log-format takes text or json') if ($self->option('log-format') // 'text') !~ /\A(?:text|json)\z/;
    fail(usage => '--token-file needs --listen')     if $self->option('token-file') && !$self->option('listen');
    fail(usage => '--observe changes nothing and serves nothing, so it takes neither --etcd nor --listen')
        if $self->option('observe') && ($self->option('etcd') || $self->option('listen'));
    my (undef, $expected) = read_value(publish_etcd => $self->option('etcd') // '');
    return $expected && fail(usage => "--etcd takes $expected. A user and password belong in the config");
}

sub _logging ($self) {
    my $syslog = $self->option('syslog');
    return (
        defined $syslog                               ? (syslog => $syslog || '/dev/log')          : (),
        ($self->option('log-format') // '') eq 'json' ? (format => \&Regent::Util::Log::json_line) : (),
    );
}

# A HUP while the config is first read must neither end the monitor nor be lost.
sub _monitor ($self, $file) {
    my $is_stale;
    $SIG{HUP} = sub { $is_stale = 1 };    ## no critic (RequireLocalizedPunctuationVars)
    my $config  = $self->load_config($file);
    my %logging = $self->_logging;
    $logging{name} = $config->name if $self->is_fleet || %logging;
    my $monitor = Regent::Service::Monitor->new(
        config  => $config,
        policy  => { observe => $self->option('observe') },
        logging => \%logging,
        etcd    => $self->option('etcd')
    )->obey_signals;
    kill HUP => $$ if $is_stale;
    return $monitor;
}

# The port is opened here, so that a mistake stops the service at its start.
sub _web ($self) {
    my $address = $self->option('listen') // return;
    my ($host, $port) = $address =~ /\A\[?(.+?)\]?:(\d+)\z/a
        or fail(usage => '--listen takes HOST:PORT, such as 127.0.0.1:8080');
    my $listener = IO::Socket::IP->new(LocalHost => $host, LocalPort => $port, Listen => 512, ReuseAddr => 1)
        // fail(usage => "cannot listen on $address: $@");
    my $file = $self->option('token-file');
    my $token =
        $file && (eval { path($file)->slurp_raw } // fail(usage => "cannot read $file: $!")) =~ s/\A\s+|\s+\z//gr;
    fail(usage => "the token in $file must be one word of 16 characters or more")
        if $file && $token !~ /\A[!-~]{16,}\z/;
    $self->{listener} = $listener;
    return sub ($socket) {
        require Regent::Web;
        Regent::Web->serve($listener, $socket, $token);
    };
}

1;

__END__

=head1 NAME

regent monitor - watch clusters, and fail over when a primary dies

=head1 SYNOPSIS

  regent monitor --conf FILE [--conf FILE ...] [OPTIONS]
  regent monitor --conf-dir DIR [OPTIONS]

=head1 DESCRIPTION

Runs in the foreground. After a failover it watches the new primary, demotes the old one at first contact, and rejoins it
if that is safe. Each cluster has a process of its own, which is restarted if it dies.

HUP adds, changes and drops clusters; a bad file leaves the old settings in force, and an unchanged one does nothing. TERM stops it, once a failover in
progress has finished.

=head1 OPTIONS

=over

=item --conf-dir DIR

Watch each F<*.cnf> in this directory.

=item --observe

Only log what would be done: no lock, hook or write. It can run beside MHA.

=item --listen HOST:PORT

Serve the page, the API, the metrics and the health routes.

=item --token-file FILE

The bearer token for pause, resume and switch over HTTP. Without one, those are off.

=item --etcd URL[,URL...]

Share the clusters and their journals with other managers.

=item --log-format text|json

=item --syslog [SOCKET]

Log to syslog, through F</dev/log> by default, instead of C<manager_log> or standard error.

=back

=head1 EXIT CODES

0 stopped, 1 another monitor has this cluster's directory, 2 bad usage or config, 20 an unfinished operation does not
match the servers.

=cut
