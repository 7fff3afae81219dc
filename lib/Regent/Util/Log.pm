package Regent::Util::Log;

use v5.26;
use warnings;
use experimental 'signatures';

# The log of one cluster. A command that is waiting for an operation listens in on it.

use Log::Dispatch;
use Path::Tiny 'path';
use POSIX 'strftime';
use Regent::Util::Async 'wall_time';
use Regent::Util::Error 'fail';
use Regent::Util::Json 'public_json';

# %args: file (stderr without one), syslog, level, name (put before each line), silent, format (a sub).
sub new ($class, %args) {
    my $self = bless { format => \&plain_line, %args, listeners => {}, said => {} }, $class;
    $self->{dispatch} = Log::Dispatch->new(outputs => [$args{silent} ? () : _output(%args)]);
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

sub debug   ($self, $text) { return $self->_write(debug   => $text) }
sub info    ($self, $text) { return $self->_write(info    => $text) }
sub warning ($self, $text) { return $self->_write(warning => $text) }
sub error   ($self, $text) { return $self->_write(error   => $text) }

# A command prints its own summary, so listeners are spared the report.
sub report ($self, $text) {
    local $self->{listeners} = {};
    return $self->info($text);
}

# For a condition that lasts: true only when what there is to say about the topic has changed.
sub is_news ($self, $topic, $text) {
    return 0 if ($self->{said}{$topic} // '') eq ($text // '');
    $self->{said}{$topic} = $text;
    return 1;
}

sub add_listener    ($self, $listener) { return $self->{listeners}{$listener} = $listener }
sub remove_listener ($self, $listener) { return delete $self->{listeners}{$listener} }

# A log that cannot be written, on a full disk say, must not stop a failover.
sub _write ($self, $level, $text) {
    $text =~ tr/\x00-\x08\x0b-\x1f\x7f/?/;
    $_->($level, $text) for $level eq 'debug' ? () : values $self->{listeners}->%*;
    return if !$self->{dispatch}->would_log($level);
    my $line = $self->{format}->($level, $self->{name}, $text);
    eval { $self->{dispatch}->log(level => $level, message => $line); 1 } or print {*STDERR} "$line\n";
    return;
}

sub _output (%args) {
    my @common = (min_level => $args{level} // 'info', newline => 1);
    return [
        'Syslog', @common,
        ident    => 'regent',
        facility => 'daemon',
        logopt   => 'pid',
        socket   => { type => 'unix', path => $args{syslog} }
        ]
        if $args{syslog};
    return ['Screen', @common, stderr => 1] if !$args{file};
    eval { path($args{file})->touchpath; 1 }
        or fail(usage => "cannot write the log $args{file}: $!. Set manager_log to a file that this user may write.");
    return ['File', @common, filename => $args{file}, mode => 'append', close_after_write => 1];
}

1;
