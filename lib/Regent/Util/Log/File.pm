package Regent::Util::Log::File;

use v5.26;
use warnings;
use experimental 'signatures';

# A log file, or a FIFO. A file is opened for each line, so that rotation needs no signal.

use parent 'Regent::Util::Log::Outlet';

use Errno 'EAGAIN';
use Fcntl qw(O_APPEND O_CREAT O_NOCTTY O_NONBLOCK O_WRONLY);

sub name ($self) { return $self->{path} }

sub transmit ($self, $bytes) {
    my $handle = $self->{fifo} // $self->_open;
    my $sent   = $handle && do { local $SIG{PIPE} = 'IGNORE'; syswrite $handle, $bytes };
    return $sent if $sent || !$!{ENXIO} && !$!{EPIPE};

    # A FIFO that has no reader may get one.
    delete $self->{fifo};
    $! = EAGAIN;    ## no critic (RequireLocalizedPunctuationVars)
    return;
}

# A FIFO stays open, since its reader would take each close for the end.
sub _open ($self) {
    sysopen my $handle, $self->{path}, O_WRONLY | O_APPEND | O_CREAT | O_NONBLOCK | O_NOCTTY or return;
    $self->{fifo} = $handle if -p $handle;
    return $handle;
}

1;
