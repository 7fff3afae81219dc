package Regent::Test::Browser;

use v5.26;
use warnings;
use experimental 'signatures';

# One tab of a headless Chromium, driven over its debugging pipe.

use Cpanel::JSON::XS qw(decode_json encode_json);
use MIME::Base64 'decode_base64';
use Path::Tiny qw(path tempdir);
use POSIX 'mkfifo';
use Regent::Test::Util qw(end_process program spawn wait_until);

use Class::Tiny { zone => 'UTC', directory => sub { tempdir('regent-XXXXXX') } };

sub BUILD ($self, $) {
    my ($orders, $answers) = map { $self->directory->child($_) } qw(orders answers);
    mkfifo($_, oct 600) or die "mkfifo: $!" for $orders, $answers;
    my @flags = (
        qw(--headless --no-first-run --no-proxy-server --remote-debugging-pipe),
        map({ "--disable-$_" } qw(gpu quic background-networking component-update sync)),
        '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1',
        '--user-data-dir=' . $self->directory->child('profile'),
        $> ? () : '--no-sandbox'
    );
    my %env = (TZ => $self->zone, ORDERS => "$orders", ANSWERS => "$answers");
    $self->{owner} = $$;
    $self->{pid} =
        spawn(['sh', '-c', 'exec "$@" 3<"$ORDERS" 4>"$ANSWERS"', 'sh', program('chromium'), @flags], env => \%env);
    $self->{orders}  = $orders->openw_raw;
    $self->{answers} = $answers->openr_raw;
    $self->{orders}->autoflush(1);
    my $tab = $self->ask('Target.createTarget', url => 'about:blank');
    $self->{session} = $self->ask('Target.attachToTarget', %$tab, flatten => \1)->{sessionId};
    $self->resize(1280);
    return;
}

sub ask ($self, $method, %parameters) {
    my %order = (id => ++$self->{orders_given}, method => $method, params => \%parameters);
    print { $self->{orders} } encode_json({ %order, $self->{session} ? (sessionId => $self->{session}) : () }), "\0";
    local $/ = "\0";
    while (my $text = readline $self->{answers}) {
        my $answer = decode_json($text =~ s/\0\z//r);
        next if ($answer->{id} // 0) != $order{id};
        return $answer->{result} // die "$method: $answer->{error}{message}\n";
    }
    die "the browser has ended\n";
}

sub visit ($self, $url) {
    $self->ask('Page.navigate', url => $url);
    return $self;
}

sub evaluate ($self, $script) {
    my $outcome = $self->ask('Runtime.evaluate', expression => $script, returnByValue => \1, awaitPromise => \1);
    die "$script: $outcome->{result}{description}\n" if $outcome->{exceptionDetails};
    return $outcome->{result}{value};
}

# What is shown of the elements, a line for each.
sub text_of ($self, $selector) {
    my $quoted = Cpanel::JSON::XS->new->allow_nonref->encode($selector);
    return $self->evaluate(
        qq{[...document.querySelectorAll($quoted)].map((node) => node.innerText.replace(/\\s+/g, ' ')).join('\\n')});
}

sub await_text ($self, $selector, $pattern) {
    my $text = '';
    return eval {
        wait_until "$selector shows $pattern", sub { ($text = $self->text_of($selector)) =~ $pattern && $text }
    } // die "$selector does not show $pattern, but '$text', in: ", $self->text_of('body'), "\n";
}

sub resize ($self, $width, $height = 900) {
    $self->ask(
        'Emulation.setDeviceMetricsOverride',
        width             => 0 + $width,
        height            => 0 + $height,
        deviceScaleFactor => 1,
        mobile            => \0
    );
    return $self;
}

sub press_tab ($self) {
    $self->ask('Input.dispatchKeyEvent', type => $_, key => 'Tab', windowsVirtualKeyCode => 9) for qw(keyDown keyUp);
    return $self;
}

# $scheme is light or dark.
sub photograph ($self, $file, $scheme = 'light') {
    $self->ask('Emulation.setEmulatedMedia', features => [{ name => 'prefers-color-scheme', value => $scheme }]);
    return path($file)->spew_raw(decode_base64($self->ask('Page.captureScreenshot')->{data}));
}

sub DEMOLISH ($self, @) {
    local $? = $?;
    return $$ == ($self->{owner} // 0) && end_process($self->{pid});
}

1;
