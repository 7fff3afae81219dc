package Regent::Node;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The manager's end of SSH: starts the helper on a database host, keeps it warm, and calls its verbs.

use File::Basename 'dirname';
use File::Temp;
use IO::Async::Stream;
use List::Util 'uniq';
use Net::OpenSSH;
use Text::ParseWords 'shellwords';
use Regent::Node::Binlog::Event 'MAGIC';
use Regent::Node::Bundle;
use Regent::Position::File 'compare_positions';
use Regent::Util::Async qw(background delay loop now poll within);
use Regent::Util::Error 'fail';
use Regent::Util::Json qw(from_json to_json);
use Regent::Util::Reserve;

use Class::Tiny qw(config failure), { highest_number => 0, answered_at => 0 };

use constant { CALL_SECONDS => 60, PIECE => 512 * 1024 };

sub is_ready   ($self) { return $self->{stream} && $self->{greeted} }
sub is_working ($self) { return $self->{stream} && $self->{calls}->@* }

# Where a feed can listen: loopback, or for a server with a network of its own, this end of the SSH session.
sub feed_addresses ($self) { return uniq '127.0.0.1', $self->config->{ssh_address} // $self->config->{ip} }

sub start ($self) {
    return Future->done                           if $self->is_ready;
    $self->{starting} = background($self->_start) if !$self->{starting} || $self->{starting}->is_ready;
    return $self->{starting}->without_cancel;
}

sub stop ($self, $why = 'the SSH session was closed') {
    my $stream = delete $self->{stream};
    $self->{greeted} = 0;
    $stream->close_now if $stream;
    kill TERM => keys((delete $self->{children} // {})->%*);
    $_->fail(Regent::Util::Error->new(unreachable => $self->config->{id} . ": $why"))
        for (delete $self->{calls} // [])->@*;
    return;
}

sub call ($self, $verb, %args) {
    return Future->fail(
        Regent::Util::Error->new(unreachable => $self->config->{id} . ': ' . ($self->failure // 'no SSH session')))
        if !$self->{stream};
    my $payload = delete $args{payload} // '';
    my $reply   = loop->new_future;
    push $self->{calls}->@*, $reply;
    $self->{stream}->write(to_json({ verb => $verb, args => \%args, size => length $payload }) . "\n" . $payload);
    return within(CALL_SECONDS, $reply, 'the helper on ' . $self->config->{id} . " did not answer '$verb'");
}

# Has the helper extract transactions, and keeps them in a file. Resolves to the extract's summary. If it takes
# more than one piece, `on_growing` is called once the first is in the file, and `check` after each.
async sub save_extract ($self, $path, %what) {
    my ($on_growing, $check) = delete @what{qw(on_growing check)};
    my $reply = await $self->call(extract => %what);
    return $reply->{summary} if $reply->{summary} && !compare_positions($reply->{summary}->@{qw(from to)});

    my $reserve = Regent::Util::Reserve->new(directory => dirname $path);
    my $file    = $reserve->create($path) // _cannot_write($path);
    while (1) {
        my $next = !$reply->{summary} && $self->call(extract_more => id => $reply->{id});
        $reserve->append($file, $reply->{payload} // '') or _cannot_write($path);
        last            if !$next;
        $check->()      if $check;
        $on_growing->() if $on_growing;
        undef $on_growing;
        $reply = await $next;
    }
    ((!$reply->{summary}{transactions} || $file->sync) && close $file) or _cannot_write($path);
    return $reply->{summary};
}

# $growing is a Future, for a file that is still being written.
async sub send_extract ($self, $path, $growing = undef) {
    open my $file, '<:raw', $path or fail(gap => "cannot read $path: $!");    ## no critic (BriefOpen)
    sysseek $file, length MAGIC, 0;
    while (1) {
        my $is_complete = !$growing || $growing->is_ready;
        my $length      = sysread $file, my $piece, PIECE;
        last if !$length && $is_complete;
        await($length ? $self->call(feed_write => payload => $piece) : delay(0.01));
    }
    return;
}

# Half an extract is of no use, and its room is needed for the journal.
sub _cannot_write ($path) {
    my $why = "$!";
    unlink $path;
    return fail(store => "cannot write $path: $why. Make room on the manager's disk");
}

# A temporary file or directory. On a full disk, memory serves.
sub _temporary ($method) {
    my @template = (TEMPLATE => 'regent-XXXXXX');
    return eval { File::Temp->$method(@template, TMPDIR => 1) } // File::Temp->$method(@template, DIR => '/dev/shm');
}

async sub _start ($self) {
    my $config = $self->config;
    fail(unreachable => $self->failure('SSH is turned off (ssh=0)')) if !$config->{ssh};
    my $errors = _temporary('new');
    my $hello  = eval {
        await $self->_open_session($errors);
        my $program = Regent::Node::Bundle::program();
        $self->{stream}->write(length($program) . "\n$program");
        await within(
            $config->{ssh_connection_timeout},
            $self->call(hello => workdir => $config->{remote_workdir}, name => $config->{id}),
            'the helper did not start'
        );
    };
    if (!$hello) {
        my $error = "$@";
        $self->stop;
        seek $errors, 0, 0;
        fail(unreachable => $self->failure(_why_not_started($error, readline $errors)));
    }
    $self->highest_number($hello->{number});
    $self->failure(undef);
    return $self->{greeted} = 1;
}

sub _why_not_started ($error, @stderr) {
    my ($lack) = map { /(perl: (?:command )?not found|Can't locate \S+\.pm|Perl v\S+ required)/ } @stderr;
    return "SSH works, but the helper does not start: $lack. Install the package perl, 5.26 or later" if $lack;
    my ($said) = reverse grep { /\S/ && !/\AWarning: Permanently added/ } @stderr;
    return 'SSH failed: ' . ($said // $error) =~ s/\s+\z//r;
}

async sub _open_session ($self, $errors) {
    my $config    = $self->config;
    my $directory = _temporary('newdir');
    my $seconds   = int($config->{ssh_connection_timeout} + 0.999);

    # The first value that ssh is given for an option counts, so the user's come before the defaults.
    my @defaults = (
        "ConnectTimeout=$seconds",
        qw(BatchMode=yes StrictHostKeyChecking=accept-new ServerAliveInterval=3 ServerAliveCountMax=4)
    );
    my $ssh = Net::OpenSSH->new(
        $config->{ssh_host} // $config->{hostname},
        user             => $config->{ssh_user},
        port             => $config->{ssh_port},
        async            => 1,
        ctl_path         => "$directory/socket",
        strict_mode      => 0,
        master_setpgrp   => 1,
        master_stderr_fh => $errors,
        master_opts      => [shellwords($config->{ssh_options} // ''), map { (-o => $_) } @defaults],
    );
    await poll($seconds + 1, sub { Future->done($ssh->error || $ssh->wait_for_master(1)) });
    fail(unreachable => $ssh->error || 'no connection in time') if $ssh->error || !$ssh->wait_for_master(1);

    my @perl = ($config->{ssh_sudo} ? qw(sudo -n) : (), 'perl', '-e', Regent::Node::Bundle::LOADER);
    my ($input, $output, undef, $pid) =
        $ssh->open_ex({ stdin_pipe => 1, stdout_pipe => 1, stderr_fh => $errors, setpgrp => 1 }, @perl)
        or fail(unreachable => $ssh->error);
    $self->_adopt($pid, $ssh->disown_master);
    $self->_attach($input, $output);

    # Once the session is open, the master is told to end with it. Else it would outlive a killed manager.
    $self->{on_first_reply} = sub () {
        my $told =
            loop->run_process(command => [qw(ssh -q -O stop -S), "$directory/socket", 'host'], capture => ['stderr']);
        background($told->on_ready(sub (@) { undef $directory }));
    };
    return;
}

sub _adopt ($self, @pids) {
    my $children = $self->{children} = { map { $_ => 1 } @pids };
    for my $pid (@pids) {
        loop->watch_process($pid => sub (@) { delete $children->{$pid} });
    }
    return;
}

sub _attach ($self, $input, $output) {
    $_->blocking(0) for $input, $output;
    @$self{qw(calls reply)} = ([], undef);
    $self->{stream} = IO::Async::Stream->new(
        read_handle  => $output,
        write_handle => $input,
        read_len     => 65_536,
        write_len    => 65_536,
        autoflush    => 1,
        on_read      => sub ($stream, $buffer, @) { $self->_take_reply($buffer) },
        on_closed    => sub (@) { $self->stop($self->failure('the SSH session ended')) if delete $self->{stream} },
    );
    return loop->add($self->{stream});
}

# A login script may print lines of its own before the helper starts.
sub _take_reply ($self, $buffer) {
    if (!$self->{reply}) {
        $$buffer =~ s/\A(.*)\n// or return 0;
        my ($json) = $1 =~ /(\{".*\})\z/ or return 1;
        $self->{reply} = from_json($json);
    }
    return 0 if length $$buffer < ($self->{reply}{size} // 0);
    my $reply = delete $self->{reply};
    $reply->{result}{payload} = substr $$buffer, 0, $reply->{size}, '' if $reply->{size};
    $self->answered_at(now);
    $_->() for delete $self->{on_first_reply} // ();

    my $call = shift $self->{calls}->@* // return 0;
    $reply->{result} ? $call->done($reply->{result}) : $call->fail(Regent::Util::Error->new(@$reply{qw(kind message)}));
    return !!$self->{stream};
}

1;
