import java.io.FileInputStream;

public class Forgetful {
    static FileInputStream kept;

    public static void main(String[] arguments) throws Exception {
        new FileInputStream(arguments[0]).close();
        kept = new FileInputStream(arguments[1]);
    }
}
