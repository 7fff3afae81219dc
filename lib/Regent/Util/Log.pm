package Regent::Util::Log;

use v5.26;
use warnings;
use experimental 'signatures';

# The log of one cluster. A command that is waiting for an operation listens in on it.

use Path::Tiny 'path';
use POSIX 'strftime';
use Regent::Util::Async 'wall_time';
use Regent::Util::Error 'fail';
use Regent::Util::Json 'public_json';
use Regent::Util::Log::File;
use Regent::Util::Log::Stderr;
use Regent::Util::Log::Syslog;
use Regent::Util::Printable 'printable';

# %args: file (stderr without one), syslog, level, name (put before each line), silent, format (a sub).
sub new ($class, %args) {
    my $self   = bless { format => \&plain_line, %args, listeners => {}, said => {} }, $class;
    my $format = $self->{format};
    my $name   = $args{name} && printable($args{name});
    return $self if $args{silent};

    # It is slow to load, and most commands log nothing.
    require Log::Dispatch;

    # Log::Dispatch's own outputs wait for their reader, which would hold up a failover.
    my $outlet = $self->{outlet} = _outlet(%args);
    my $notice = sub ($text) { $format->(warning => $name, $text) };
    my $put    = sub (%line) { $outlet->put($line{level}, $format->($line{level}, $name, $line{message}), $notice) };
    $self->{dispatch} = Log::Dispatch->new(outputs => [[Code => min_level => $args{level} // 'info', code => $put]]);
    return $self;
}

sub timestamp ($time) {
    return strftime('%Y-%m-%d %H:%M:%S', localtime $time) . sprintf '.%03d', 1000 * ($time - int $time);
}

sub plain_line ($level, $name, $text) {
    return sprintf '%s [%s] %s%s', timestamp(wall_time), $level, $name ? "$name: " : '', $text;
}

sub json_line ($level, $name, $text) {
    my $time = wall_time;
    my $utc  = strftime('%Y-%m-%dT%H:%M:%S', gmtime $time) . sprintf '.%03dZ', 1000 * ($time - int $time);
    return public_json({ time => $utc, level => $level, cluster => $name, message => $text }, 1);
}

# An entry has a line for each argument, whatever the arguments hold.
sub debug   ($self, @lines) { return $self->_write(debug   => @lines) }
sub info    ($self, @lines) { return $self->_write(info    => @lines) }
sub warning ($self, @lines) { return $self->_write(warning => @lines) }
sub error   ($self, @lines) { return $self->_write(error   => @lines) }

# A command prints its own summary, so listeners are spared the report. Whoever joined its lines has
# made each printable.
sub report ($self, $text) {
    local $self->{listeners} = {};
    return $self->info(split /\n/, $text);
}

# For a condition that lasts: true only when what there is to say about the topic has changed.
sub is_news ($self, $topic, $text) {
    return 0 if ($self->{said}{$topic} // '') eq ($text // '');
    $self->{said}{$topic} = $text;
    return 1;
}

sub add_listener    ($self, $listener) { return $self->{listeners}{$listener} = $listener }
sub remove_listener ($self, $listener) { return delete $self->{listeners}{$listener} }

# Why lines do not reach the log now, if they don't; and how many this process has dropped.
sub trouble ($self) { return $self->{outlet} && $self->{outlet}->trouble }
sub dropped ($self) { return $self->{outlet} ? $self->{outlet}->dropped : 0 }

sub _write ($self, $level, @lines) {
    my $text = join "\n", map { printable($_) } @lines;
    $_->($level, $text) for $level eq 'debug' ? () : values $self->{listeners}->%*;
    return $self->{dispatch} && $self->{dispatch}->log(level => $level, message => $text);
}

sub _outlet (%args) {
    my $stderr = Regent::Util::Log::Stderr->outlet;
    return Regent::Util::Log::Syslog->to($args{syslog}, $stderr) if $args{syslog};
    return $stderr                                               if !$args{file} || $args{file} eq '/dev/stderr';

    # A full disk is no reason to leave a cluster unwatched.
    my $file        = path($args{file});
    my $is_writable = -p $file || eval { $file->parent->mkpath; $file->opena_raw } || $!{ENOSPC};
    fail(usage => "cannot write the log $file: $!. Set manager_log to a file that this user may write.")
        if !$is_writable;
    return Regent::Util::Log::File->to($args{file}, $stderr);
}

1;
