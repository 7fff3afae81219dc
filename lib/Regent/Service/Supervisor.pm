package Regent::Service::Supervisor;

use v5.26;
use warnings;
use experimental 'signatures';

# One process for each cluster, and one for the web. The supervisor itself only starts and restarts them: it
# never reads a config or touches the network, so no cluster can hold it up.
#
# Each child holds one end of a socket pair and writes a line every few seconds. Silence means that it hangs;
# for the child, the end of the socket means that the supervisor is gone.

use IO::Select;
use IO::Socket::UNIX;
use List::Util 'min';
use Regent::Config;
use Regent::Util::Async qw(loop now);
use Regent::Util::Error qw(error_kind error_text fail);
use Regent::Util::Json  qw(from_json to_json);
use Regent::Util::Log::Outlet;
use POSIX  qw(WNOHANG _exit);
use Socket qw(AF_UNIX MSG_DONTWAIT PF_UNSPEC SOCK_DGRAM SOCK_STREAM);

# `files` lists the config files; `watch` takes one and the socket, and `web`, if set, the socket; each returns an exit code.
use Class::Tiny qw(files watch web log), { children => sub { {} } };

use constant { BEAT_SECONDS => 5, HUNG_SECONDS => 60, WEB => '/web' };

sub run ($self) {
    my ($reload, $stopping) = (0, 0);
    local $SIG{HUP}          = sub { $reload = 1 };
    local @SIG{qw(INT TERM)} = (sub { $stopping ||= 1 }) x 2;
    local $SIG{CHLD}         = sub { };
    local $SIG{PIPE}         = 'IGNORE';
    $self->_list_clusters;
    $self->children->{ +WEB } = { due => 0 } if $self->web;
    notify('READY=1');

    while (!$stopping || grep { $_->{pid} } values $self->children->%*) {
        $self->_reload if $reload && $reload-- && !$stopping;
        if ($stopping == 1) {
            notify('STOPPING=1');
            kill TERM => map { $_->{pid} // () } values $self->children->%*;
            $stopping = 2;
        }
        $self->_reap($stopping);
        $self->_start($_)
            for grep { !$stopping && !$self->children->{$_}{pid} && now >= $self->children->{$_}{due} }
            sort keys $self->children->%*;
        $self->_tell_web;
        $self->_listen;
        Regent::Util::Log::Outlet::flush_all();
        notify('WATCHDOG=1');
    }
    return 0;
}

# systemd's readiness and watchdog protocol. A message that nobody takes is dropped, or signals would wait behind it.
sub notify ($message) {
    my $path   = $ENV{NOTIFY_SOCKET}                                                     // return;
    my $socket = IO::Socket::UNIX->new(Type => SOCK_DGRAM, Peer => $path =~ s/\A\@/\0/r) // return;
    return $socket->send($message, MSG_DONTWAIT);
}

# A watcher's end of the socket.
sub report_to ($socket, $monitor) {
    require IO::Async::Timer::Periodic;
    my $beat = sub (@) { syswrite $socket, to_json({ directory => $monitor->config->state_directory }) . "\n" };
    loop->add(
        IO::Async::Timer::Periodic->new(
            first_interval => 0,
            interval       => BEAT_SECONDS,
            reschedule     => 'drift',
            on_tick        => $beat
        )->start
    );
    loop->watch_io(
        handle        => $socket,
        on_read_ready => sub (@) { loop->unwatch_io(handle => $socket, on_read_ready => 1); $monitor->stop }
    );
    return;
}

sub _list_clusters ($self) {
    my ($children, %file) = ($self->children);
    for my $file ($self->files->()) {
        my $name = Regent::Config::name_of($file);
        fail(usage => "$file and $file{$name} would both be the cluster '$name'; rename one") if $file{$name};
        $file{$name} = $file;
    }
    for my $name (grep { $_ ne WEB && !$file{$_} } keys %$children) {
        $self->log->info("$name is no longer configured");
        $children->{$name}{pid}
            ? kill(USR1 => $children->{$name}{pid}) && ($children->{$name}{dropped} = 1)
            : delete $children->{$name};
    }
    ($children->{$_} //= {})->@{qw(file due dropped)} = ($file{$_}, 0, 0) for keys %file;
    return;
}

sub _reload ($self) {
    notify('RELOADING=1');
    eval { $self->_list_clusters; 1 }
        or $self->log->error('the old list of clusters stays in force: ' . error_text($@));
    kill HUP => map { $_->{pid} && $_->{file} && !$_->{dropped} ? $_->{pid} : () } values $self->children->%*;
    return notify('READY=1');
}

sub _start ($self, $name) {
    my $child = $self->children->{$name};
    $child->{due} = now + 1;
    socketpair my $own, my $other, AF_UNIX, SOCK_STREAM, PF_UNSPEC
        or return $self->log->error("cannot start $name: $!");
    my $pid = fork // return $self->log->error("cannot start $name: $!");
    if (!$pid) {
        close $_ for $own, map { $_->{socket} // () } values $self->children->%*;
        my $exit = $self->_be_child($name, $child->{file}, $other);
        Regent::Util::Log::Outlet::drain_all();
        _exit($exit);
    }
    $own->blocking(0);
    @$child{qw(pid socket heard_at started_at told buffer)} = ($pid, $own, now, now, '', '');
    return;
}

sub _be_child ($self, $name, $file, $socket) {
    local @SIG{qw(INT TERM CHLD USR1 HUP)} = (('DEFAULT') x 4, 'IGNORE');
    local $0 = $file ? "regent: watching $name" : 'regent: web';
    delete local $ENV{NOTIFY_SOCKET};
    srand;
    my $exit = eval { $file ? $self->watch->($file, $socket) : $self->web->($socket) };
    return $exit if defined $exit;
    my $error = $@;
    syswrite $socket, to_json({ error => error_text($error) }) . "\n";
    return error_kind($error) eq 'usage' ? 2 : 20;
}

sub _reap ($self, $stopping) {
    my $children = $self->children;
    for my $name (grep { $children->{$_}{pid} } keys %$children) {
        my $child = $children->{$name};
        if (!waitpid $child->{pid}, WNOHANG) {
            next if !$child->{file} || now < $child->{heard_at} + HUNG_SECONDS;
            $self->log->error("the watcher of $name hangs, and is killed");
            kill KILL => $child->{pid};
            $child->{heard_at} = now;
            next;
        }
        my $status = $?;
        $self->_read($child);
        delete @$child{qw(pid socket)};
        next if $stopping || $child->{dropped} && delete $children->{$name};

        $child->{failures} = now > $child->{started_at} + 10 ? 0 : ($child->{failures} // -1) + 1;
        $child->{due}      = now + ($status >> 8 == 2 ? 30 : min 30, 2**$child->{failures} - 1);
        my $why = $child->{error}
            // ($status & 127 ? 'it was killed by signal ' . ($status & 127) : 'it exited with ' . ($status >> 8));
        $self->log->error(
            ($child->{file} ? "$name is not watched" : 'the web server is down') . ", and will be started again: $why")
            if $self->log->is_news($name => $child->{error} // now);
    }
    return;
}

sub _listen ($self) {
    my %child  = map { $_->{socket} ? (fileno $_->{socket} => $_) : () } values $self->children->%*;
    my $before = now;
    $self->_read($child{ fileno $_ }) for IO::Select->new(map { $_->{socket} } values %child)->can_read(1);
    select undef, undef, undef, 1 if !%child;    ## no critic (ProhibitSleepViaSelect)

    # After the whole service was suspended, silence proves nothing.
    $_->{heard_at} = now for now > $before + BEAT_SECONDS ? values %child : ();
    return;
}

sub _read ($self, $child) {
    1 while sysread $child->{socket}, $child->{buffer}, 65_536, length $child->{buffer};
    while ($child->{buffer} =~ s/\A(.*)\n//) {
        my $message = from_json($1);
        @$child{qw(heard_at error)} = (now, $message->{error});
        $child->{directory} = $message->{directory} // $child->{directory};
    }
    return;
}

sub _tell_web ($self) {
    my $children = $self->children;
    my $web      = $children->{ +WEB };
    return if !$web || !$web->{socket};
    my $fleet =
        to_json({ map { $_ => { $children->{$_}->%{qw(directory error)} } } grep { $_ ne WEB } keys %$children })
        . "\n";
    @$web{qw(told unsent)} = ($fleet, ($web->{told} ? $web->{unsent} : '') . $fleet)
        if $fleet ne $web->{told} && !($web->{told} && length $web->{unsent});
    substr $web->{unsent}, 0, syswrite($web->{socket}, $web->{unsent}) // 0, '' if length $web->{unsent};
    return;
}

1;
