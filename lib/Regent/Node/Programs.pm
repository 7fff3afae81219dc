package Regent::Node::Programs;

use v5.26;
use warnings;
use experimental 'signatures';

# Long-running programs on a database host. No verb here waits long, so the helper stays free for a failover.

use File::Temp 'tempfile';
use IO::Handle;
use IO::Select;
use List::Util 'any';
use POSIX qw(WNOHANG _exit);
use Regent::Util::Error 'fail';

use constant PATIENCE => 0.1;

sub _path () { return "$ENV{PATH}:/usr/sbin:/sbin" }

sub missing (%args) {
    my @directories = split /:/, _path;
    my $is_there    = sub ($name) {
        any { -x "$_/$name" } @directories;
    };
    return { names => [grep { !$is_there->($_) } $args{names}->@*] };
}

sub new ($class) { return bless {}, $class }

# %args: name, command (a list), env, and pipe: 'in' or 'out' for the end that the manager streams.
# One that `stays` is not ended with the helper.
sub program_start ($self, %args) {
    my $log = tempfile();
    pipe my $reader, my $writer or fail(refused => "pipe: $!");
    my $side = $args{pipe} // '';
    my $pid  = fork        // fail(refused => "fork: $!");
    if (!$pid) {
        local %ENV = (%ENV, PATH => _path(), ($args{env} // {})->%*);
        local $SIG{PIPE} = 'DEFAULT';
        ($side eq 'in' ? open STDIN, '<&', $reader : open STDIN, '<', '/dev/null') or _exit(127);
        open STDOUT, '>&', $side eq 'out' ? $writer : $log or _exit(127);
        open STDERR, '>&', $log                            or _exit(127);
        exec { $args{command}[0] } $args{command}->@* or print {*STDERR} "cannot run $args{command}[0]: $!\n";
        _exit(127);
    }
    $self->{ $args{name} } =
        { pid => $pid, log => $log, stays => $args{stays}, pipe => $side eq 'in' ? $writer : $reader };
    return {};
}

sub program_read ($self, %args) {
    my ($pipe, $bytes) = ($self->{ $args{name} }{pipe}, '');
    while (length $bytes < 512 * 1024 && IO::Select->new($pipe)->can_read(length $bytes ? 0.002 : PATIENCE)) {
        sysread $pipe, $bytes, 65_536, length $bytes or return { payload => $bytes, ended => 1 };
    }
    return { payload => $bytes };
}

sub program_write ($self, %args) {
    my $pipe = $self->{ $args{name} }{pipe};
    print {$pipe} $args{payload} // '' and $pipe->flush
        or fail(refused => "$args{name} stopped reading: " . $self->_last_words($args{name}));
    return {};
}

# Ends its input, and tells whether it has ended; fails if it has failed.
sub program_wait ($self, %args) {
    my $program = $self->{ $args{name} };
    delete $program->{pipe};
    return { ended => 0 } if !waitpid $program->{pid}, WNOHANG;
    my $problem = $? && $self->_last_words($args{name});
    delete $self->{ $args{name} };
    return $problem ? fail(refused => "$args{name} failed: $problem") : { ended => 1 };
}

sub programs_end ($self) {
    kill KILL => $_->{pid} and waitpid $_->{pid},
        0
        for map { delete $self->{$_} } grep { !$self->{$_}{stays} } keys %$self;
    return {};
}

sub _last_words ($self, $name) {
    my $log = $self->{$name}{log};
    seek $log, -400, 2 or seek $log, 0, 0;
    return join(' ', map { s/\s+\z//r } readline $log) || 'it said nothing';
}

sub DESTROY ($self) { return $self->programs_end }

1;
